"""From a recurrence to a program, through passes that each make one kind of choice."""

from numbakit.cells.fusion import fused
from numbakit.cells.loops import has_loops
from numbakit.cells.phases import with_phases
from numbakit.cells.program import Across, Form, Program
from numbakit.cells.recurrence import BEFORE, LOOP, START, Recurrence
from numbakit.cells.scheduling import scheduled
from numbakit.cells.stages import in_stages
from numbakit.cells.storage import with_storage
from numbakit.cells.windows import with_windows
from numbakit.core.lazy import kept_on_first


@kept_on_first
def program_of(recurrence: Recurrence, form: Form) -> Program:
    writes = recurrence.writes
    if has_loops(write.node for write in writes):
        if not form.is_packed:
            raise TypeError('a step with a loop inside runs only on the CPU, with engine="auto"')
        form = form._replace(is_one_step=True)  # its own loops are the long ones
    if form.is_packed and not form.is_one_step:
        writes = with_windows(writes, is_narrow=form.lanes is not Across.UNITS)
    writes, hoists = with_phases(writes, form)
    timed = scheduled(
        fused(writes), LOOP if form.is_one_step else START, BEFORE if hoists else LOOP
    )
    return with_storage(in_stages(timed, form))
