"""Split an unchanged model over ranks, in place, as its own plans say."""

from shardwise_parallel._cuts import Cut, cuts_of
from shardwise_parallel._layout import Axis, Layout
from shardwise_parallel._sequence import SequenceSplit, join_sequences, splits_sequences
from shardwise_parallel._split import Split, plan_split
from shardwise_parallel._whole_calls import note_part

__all__ = [
    "Axis",
    "Cut",
    "Layout",
    "SequenceSplit",
    "Split",
    "cuts_of",
    "join_sequences",
    "note_part",
    "plan_split",
    "splits_sequences",
]
