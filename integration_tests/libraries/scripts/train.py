"""The cases of every library, in one process."""

import cases
import with_accelerate
import with_lightning
import with_trainer
import with_trl

cases.run(*map(vars, (with_accelerate, with_lightning, with_trl, with_trainer)))
