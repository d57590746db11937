"""What both training examples need to run under pmap on one host or many, and to resume.

For several hosts, start the same command on each, with its own --process_id:

    --coordinator HOST:PORT --num_processes 2 --process_id 0
"""

import pathlib
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from absl import app, flags, logging

AXIS = "devices"

_COORDINATOR = flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0.")
_NUM_PROCESSES = flags.DEFINE_integer("num_processes", None, "Processes in all.", lower_bound=1)
_PROCESS_ID = flags.DEFINE_integer("process_id", None, "This process's number.", lower_bound=0)
_CPU_DEVICES = flags.DEFINE_integer(
    "cpu_devices", 2, "Devices for each process, where there is no accelerator.", lower_bound=1
)
_CHECKPOINT_DIR = flags.DEFINE_string(
    "checkpoint_dir", None, "Save here, and resume from here. All hosts must share the folder."
)
_CHECKPOINT_EVERY = flags.DEFINE_integer(
    "checkpoint_every", 100, "Steps between checkpoints.", lower_bound=1
)


def start() -> None:
    """Joins the other processes, if there are any. Call it before any other use of JAX."""
    logging.set_verbosity(logging.WARNING)  # Orbax reports every file that it writes.
    jax.config.update("jax_num_cpu_devices", _CPU_DEVICES.value)
    if _COORDINATOR.value:
        jax.distributed.initialize(_COORDINATOR.value, _NUM_PROCESSES.value, _PROCESS_ID.value)
    elif _NUM_PROCESSES.value or _PROCESS_ID.value:
        raise app.UsageError("--num_processes and --process_id need --coordinator HOST:PORT.")


def is_first() -> bool:
    """Whether this is the process that prints and plots."""
    return jax.process_index() == 0


def split(batch: np.ndarray) -> np.ndarray:
    """This process's part of a batch that all of them hold, as [local devices, examples, ...]."""
    if len(batch) % jax.device_count():
        raise app.UsageError(f"{jax.device_count()} devices cannot share a batch of {len(batch)}.")
    parts = batch.reshape(jax.process_count(), jax.local_device_count(), -1, *batch.shape[1:])
    return parts[jax.process_index()]


def replicate(tree: Any) -> Any:
    """A copy of `tree` on each local device, laid out as pmap's results are."""
    count = jax.local_device_count()
    copies = jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), tree)
    return jax.pmap(lambda tree: tree, AXIS)(copies)


def unreplicate(tree: Any) -> Any:
    """The first device's copy, as NumPy arrays."""
    return jax.tree.map(lambda x: np.asarray(x)[0], tree)


class Checkpoints:
    """Saves a replicated training state with Orbax. Without --checkpoint_dir it does nothing.

    Args:
        settings: Whatever decides the run's course, as JSON values. Resuming needs the same.
        name: A subfolder, for a program that trains several models.
    """

    def __init__(self, settings: dict[str, Any], name: str = "") -> None:
        self._settings, self._manager = settings, None
        if _CHECKPOINT_DIR.value:
            folder = pathlib.Path(_CHECKPOINT_DIR.value).expanduser().resolve() / name
            options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=False)
            self._manager = ocp.CheckpointManager(folder, options=options)

    def restore(self, state: Any) -> tuple[int, Any]:
        """The steps taken and the state after them, or 0 and `state`. Neither is replicated."""
        step = self._manager and self._manager.latest_step()
        if not step:
            return 0, state
        saved = self._manager.restore(
            step, args=ocp.args.Composite(settings=ocp.args.JsonRestore())
        )
        if saved.settings != self._settings:
            raise app.UsageError(
                f"{self._manager.directory} holds a run with {saved.settings}, but this one has "
                f"{self._settings}. Give the same flags, or another --checkpoint_dir."
            )
        target = ocp.args.StandardRestore(jax.tree.map(np.asarray, state))
        return step, self._manager.restore(step, args=ocp.args.Composite(state=target)).state

    def save(self, step: int, replicated: Any, last: bool = False) -> None:
        """Saves the state after `step` steps, if that is due or this step is the `last`."""
        if self._manager and (last or step % _CHECKPOINT_EVERY.value == 0):
            items = ocp.args.Composite(
                state=ocp.args.StandardSave(jax.tree.map(np.asarray, unreplicate(replicated))),
                settings=ocp.args.JsonSave(self._settings),
            )
            self._manager.save(step, args=items)
