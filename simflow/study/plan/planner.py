"""Ranks the layouts of a job, and sets others beside the fastest."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from simflow.analysis.training import train_result
from simflow.analysis.whole_run import Outlook
from simflow.engine.settings import OnProgress, ignore_progress
from simflow.errors import InputError
from simflow.hardware.gpus import Architecture
from simflow.names import flag
from simflow.results.study import Plan, PlanResult, Rival
from simflow.study.plan.candidates import gpus_needed, least_full
from simflow.study.plan.choices import (
    fixed_options,
    imported_layout,
    is_foreign,
    options_text,
    train_options,
)
from simflow.study.plan.description import described
from simflow.study.plan.layouts import Space, Values, is_ascend
from simflow.study.plan.reasons import compared, memory_reason
from simflow.study.plan.search import LayoutSearch
from simflow.training.job import job_of
from simflow.training.launch.request import Request
from simflow.training.model.roofline import built_in_constants
from simflow.training.options import Stack
from simflow.training.setup import JobInputs, TrainingSetup, unused_notes
from simflow.training.step import TrainingStep, simulate_step
from simflow.units import counted
from simflow.workload.placement import place

_IMPORTED = "the imported layout"


class Planner:
    def __init__(
        self,
        read: Callable[[Values], JobInputs],
        forks: bool,
        any_layout: bool,
        on_progress: OnProgress,
        outlook: Outlook | None = None,
    ) -> None:
        """`read` gives what the user asks for, with these options laid over it."""
        self._read, self._forks, self._any_layout = read, forks, any_layout
        self._on_progress, self._constants, inputs = on_progress, built_in_constants(), read({})
        gpus = inputs.request.gpus or (inputs.fabric.gpus if inputs.fabric else None)
        if gpus is None or "global_batch" not in inputs.request.options:
            cause = "a plan needs the GPUs and the batch"
            raise InputError(cause, "Give --gpus and --global-batch")
        self._own_request, self._stack, self._outlook = inputs.request, {}, outlook
        gpu = inputs.hardware(gpus)[0].gpu_type
        if "stack" not in inputs.request.options and not is_ascend(gpu):
            # What an old script leaves unsaid depends on the stack, so it is read again.
            self._stack = {"stack": Stack.TUNED}
            inputs = read(self._stack)
        self._request = inputs.request
        # One simulation is too small a part of the search to report its progress.
        self._cluster, self._notes = inputs.cluster(gpus, ignore_progress)
        self._gpus, self._placed = gpus, place(self._cluster, gpus)

    def result(self, top: int, questions: Iterable[Values]) -> PlanResult:
        request, cluster, gpu = self._request, self._cluster, self._cluster.fabric.gpu_type
        fixed = fixed_options(request, self._any_layout)
        steps, search = self._best(fixed, top)
        plans: list[Plan] = []
        notes = [*self._notes, *cluster.fabric.warnings]
        for step in steps:
            plan, own = self._plan_of(step, request, fixed, {})
            plans.append(compared(plan, plans[0]) if plans else plan)
            notes += own
        unused = [unused_notes(step.job, request.given) for step in steps]
        in_all = [note for own in unused for note in own if all(note in each for each in unused)]
        notes += [f"In these layouts, {note}" for note in in_all]
        notes += self._assumptions(fixed, search.space)
        if search.unsimulated and cluster.congestion:
            notes.append(
                f"The packet engine refused {counted(search.unsimulated, 'layout')} that may be "
                f"faster. The first: {search.refusal}"
            )
        ranking = PlanResult(
            gpus=self._gpus,
            gpu_type=gpu.name,
            gpu_memory_gb=gpu.memory_gib or 0,
            peak_tflops=gpu.bf16_tflops or 0,
            considered=search.considered,
            simulated=search.simulated,
            plans=plans,
            why=[],
            gpus_needed=None if plans else gpus_needed(cluster, fixed, self._gpus, self._constants),
            warnings=[*dict.fromkeys(notes)],
            inputs=request.inputs,
        )
        has_own = self._any_layout and imported_layout(request)
        rivals = [self._imported_rival(ranking)] if has_own else []
        rivals += [self._rival(asked, ranking) for asked in questions]
        return ranking.model_copy(update={"why": rivals})

    def _rival(self, choices: Values, ranking: PlanResult) -> Rival:
        asked, request = options_text(choices), self._read(self._stack | choices).request
        fixed = fixed_options(request, self._any_layout)
        try:
            steps = self._best(fixed, 1)[0]
            if not steps and (job := least_full(self._cluster, fixed, self._gpus, self._constants)):
                steps = [simulate_step(job, self._cluster, self._constants, self._placed)]
        except InputError as error:
            return _cannot_run(asked, error)
        if not steps:
            reason = "Out of memory, and no such layout can start."
            return Rival(asked=asked, verdict="out_of_memory", reason=reason, plan=None)
        lead = "No such layout fits, and the one below comes nearest. "
        return _judged(asked, self._plan_of(steps[0], request, fixed, choices)[0], ranking, lead)

    def _imported_rival(self, ranking: PlanResult) -> Rival:
        """The job as `train` would run it."""
        try:
            job = job_of(self._own_request.options, self._gpus)[0]
            step = simulate_step(job, self._cluster, self._constants, self._placed)
        except InputError as error:
            return _cannot_run(_IMPORTED, error)
        return _judged(_IMPORTED, self._plan_of(step, self._own_request, {}, {})[0], ranking, "")

    def _best(self, fixed: Values, top: int) -> tuple[list[TrainingStep], LayoutSearch]:
        """No steps if nothing fits in memory, and InputError if nothing can run."""
        space = Space(fixed, self._gpus, self._cluster.fabric, self._forks)
        search = LayoutSearch(self._cluster, space, self._constants, self._placed)
        if (steps := search.best(top, self._on_progress)) or search.ran_out_of_memory:
            return steps, search
        if search.refusal:
            raise search.refusal
        where = f"{self._gpus:,} GPUs for a batch of {fixed['global_batch']:,}"
        cause = f"these options allow no layout of {where}"
        try:
            job_of(fixed, self._gpus)
        except InputError as error:
            if {"tp", "pp"} <= fixed.keys():
                raise
            cause += f" (with the others at their defaults, {error.cause})"
        raise InputError(cause, "Fix fewer options, or change the batch or the GPUs")

    def _plan_of(
        self, step: TrainingStep, request: Request, fixed: Values, choices: Values
    ) -> tuple[Plan, list[str]]:
        setup = TrainingSetup(step.job, self._cluster, request, [], self._constants)
        result = train_result(setup, step)
        options = train_options(step.job, request, lambda more: self._read(choices | more).request)
        options |= {name: value for name, value in choices.items() if name not in options}
        plan, notes = described(step.job, result, self._cluster.fabric, request, fixed, options)
        run, of_run = self._outlook.of(result) if self._outlook else (None, [])
        return plan.model_copy(update={"run": run}), [*result.warnings, *notes, *of_run]

    def _assumptions(self, fixed: Values, space: Space) -> Iterator[str]:
        request = self._request
        if self._stack:
            yield "The plans are for Transformer Engine, as today's Megatron is (--stack tuned)."
        if self._stack and self._cluster.fabric.gpu_type.architecture is Architecture.VOLTA:
            yield "Volta has no Transformer Engine: give --stack fused --attention unfused."
        if "gradient_bytes" not in fixed and space.fixed["gradient_bytes"] == 4:
            yield "Gradients are in fp32, as is Megatron's default. --gradient-bytes 2 is for bf16."
        if is_foreign(request):
            yield (
                "The arguments are for Megatron-LM's command line, and are not in the format of "
                "the file that was read. Carry the layout over from the table."
            )
        if (imported := imported_layout(request)) and not self._any_layout:
            yield (
                f"What was imported fixes {', '.join(map(flag, imported))}. --any-layout searches "
                "those too, and sets the imported layout beside the best."
            )


def _cannot_run(asked: str, error: InputError) -> Rival:
    return Rival(asked=asked, verdict="cannot_run", reason=f"It cannot run: {error}", plan=None)


def _judged(asked: str, plan: Plan, ranking: PlanResult, if_too_large: str) -> Rival:
    verdict: Literal["best", "faster", "slower", "out_of_memory"] = "best"
    if plan.needed_memory_gb > ranking.gpu_memory_gb:
        verdict, reason = "out_of_memory", if_too_large + memory_reason(plan, ranking.gpu_memory_gb)
    elif not ranking.plans:
        reason = "It fits, but the other options keep it out of the search."
    elif plan.megatron_args == (best := ranking.plans[0]).megatron_args and (
        plan.step_time_s == best.step_time_s
    ):
        reason = "It did not lose: it is plan 1."
    else:
        plan = compared(plan, best)
        verdict, reason = "faster" if plan.step_time_s < best.step_time_s else "slower", plan.reason
        reason += " The search does not cover it." * (verdict == "faster")
    if plan.megatron_refusal and not any(each.megatron_refusal for each in ranking.plans):
        reason += f" {plan.megatron_refusal}."
    return Rival(asked=asked, verdict=verdict, reason=reason, plan=plan)
