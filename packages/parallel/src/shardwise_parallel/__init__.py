"""Split an unchanged model over ranks, in place, as its own plans say."""

from shardwise_parallel._balance import balance
from shardwise_parallel._collectives import all_gather, exchange, explained, from_first
from shardwise_parallel._cuts import Cut, cuts_of
from shardwise_parallel._expert_lists import ExpertNames, Share, shares_of
from shardwise_parallel._layout import Axis, Layout
from shardwise_parallel._pipeline import PlannedStage
from shardwise_parallel._sequence import SequenceSplit, join_sequences, splits_sequences
from shardwise_parallel._split import Split, plan_split
from shardwise_parallel._stage import Stage, stage_of
from shardwise_parallel._whole_calls import note_part

__all__ = [
    "Axis",
    "Cut",
    "ExpertNames",
    "Layout",
    "PlannedStage",
    "SequenceSplit",
    "Share",
    "Split",
    "Stage",
    "all_gather",
    "balance",
    "cuts_of",
    "exchange",
    "explained",
    "from_first",
    "join_sequences",
    "note_part",
    "plan_split",
    "shares_of",
    "splits_sequences",
    "stage_of",
]
