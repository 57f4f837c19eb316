from typing import Annotated

from typer import Argument, Exit, Option

from ocannlc import driver
from ocannlc.cli import options, streams
from ocannlc.formats.config.keys import MAX_STEPS
from ocannlc.formats.errors import InputError

Step = Annotated[
    str, Argument(metavar="[OBJECT]", help="A training step. Default: standard input.", show_default=False)
]
Data = Annotated[
    str, Option("--data", metavar="FILE", help="Examples by input name: .npz, .safetensors, or a folder of .npy.")
]
HeldOut = Annotated[str | None, Option("--eval-data", metavar="FILE", help="Held-out examples to evaluate on.")]
Steps = Annotated[
    int | None, Option("--steps", metavar="N", min=1, max=MAX_STEPS, help="The total, counting those before --resume.")
]
Checkpoint = Annotated[str | None, Option("--checkpoint", metavar="FILE", help="The .safetensors file to save to.")]
Resume = Annotated[bool, Option("--resume", help="Go on from the checkpoint, if it exists.")]
Log = Annotated[str | None, Option("--log", metavar="FILE", help="A line of JSON for each step.")]


def command(
    data: Data,
    source: Step = streams.STANDARD,
    eval_data: HeldOut = None,
    steps: Steps = None,
    checkpoint: Checkpoint = None,
    resume: Resume = False,
    log: Log = None,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Run a training step over a data set, alone or under mpiexec."""
    from ocannlc.runtime.ranks import joined
    from ocannlc.train.loop import Job, train
    from ocannlc.train.replicas import settings_of_rank

    job = Job(data=data, eval_data=eval_data, steps=steps, checkpoint=checkpoint, resume=resume, log=log)
    with joined() as ranks:
        with ranks.together():
            request = options.request(profile, sets, config)
            if source == streams.STANDARD and ranks.count > 1:
                raise InputError("only one rank could read standard input, so name the object's file")
            unit = streams.read(source, "train", "object")
            settings = options.settings_for(request, unit, running=True, quiet=not ranks.leads)
        settings = settings_of_rank(unit, settings, ranks)
        with ranks.together():
            program = driver.native(unit, settings)
        stopped_by = train(program, settings, job, ranks)
    if stopped_by:
        raise Exit(128 + stopped_by)
