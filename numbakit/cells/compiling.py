"""From a recurrence to a program, through passes that each make one kind of choice."""

from numbakit.cells.fusion import fused
from numbakit.cells.phases import with_phases
from numbakit.cells.program import Form, Program
from numbakit.cells.recurrence import Recurrence
from numbakit.cells.scheduling import scheduled
from numbakit.cells.stages import in_stages
from numbakit.cells.storage import with_storage
from numbakit.core.lazy import kept_on_first


@kept_on_first
def program_of(recurrence: Recurrence, form: Form) -> Program:
    writes, hoists = with_phases(recurrence.writes, form)
    return with_storage(in_stages(scheduled(fused(writes), hoists), form))
