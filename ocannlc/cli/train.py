import json
import warnings
from typing import Annotated

from typer import Argument, Exit, Option

from ocannlc import driver
from ocannlc.cli import options, streams
from ocannlc.formats.config.keys import MAX_STEPS
from ocannlc.formats.config.settings import ConfigWarning, Request, resolve
from ocannlc.formats.errors import InputError

Step = Annotated[str, Argument(metavar="[STEP]", help="An object. Default: standard input.", show_default=False)]
Object = Annotated[str, Argument(metavar="[OBJECT]", help="Default: standard input.", show_default=False)]
Data = Annotated[str, Option(metavar="FILE", help="Examples by input name: .npz, .safetensors, .csv or a folder.")]
Batch = Annotated[int | None, Option(metavar="N", min=1, help="The batch size, if the object has a choice.")]
Steps = Annotated[int | None, Option(metavar="N", min=1, max=MAX_STEPS, help="The total, with those before --resume.")]


def train(
    request: Request,
    data: Data,
    source: Step = streams.STANDARD,
    eval_data: Annotated[str | None, Option(metavar="FILE", help="Held-out examples to evaluate on.")] = None,
    steps: Steps = None,
    batch: Batch = None,
    checkpoint: Annotated[str | None, Option(metavar="FILE", help="The .safetensors file to save to.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint, if it exists.")] = False,
    log: Annotated[str | None, Option(metavar="FILE", help="A line of JSON for each step.")] = None,
) -> None:
    """Run a training step over a data set, alone or under mpiexec."""
    from ocannlc.runtime.ranks import joined
    from ocannlc.train import loop
    from ocannlc.train.replicas import settings_of_rank

    log = "/dev/stdout" if log == streams.STANDARD else log
    job = loop.Job(
        data=data, eval_data=eval_data, steps=steps, checkpoint=checkpoint, resume=resume, log=log, batch=batch
    )
    with joined() as ranks:
        if not ranks.leads:
            warnings.simplefilter("ignore", ConfigWarning)
        with ranks.together():
            resolve(request)
            if source == streams.STANDARD and ranks.count > 1:
                raise InputError("only one rank could read standard input, so name the object's file")
            unit = streams.read(source, "train", "object")
            settings = resolve(request, unit.settings, running=True)
        settings = settings_of_rank(unit, settings, ranks)
        with ranks.together():
            program = driver.native(unit, settings)
        stopped_by = loop.train(program, settings, job, ranks)
    if stopped_by:
        raise Exit(128 + stopped_by)


def eval(
    request: Request,
    data: Data,
    source: Object = streams.STANDARD,
    output: Annotated[str | None, Option("-o", metavar="FILE", help="Each example's outputs, as arrays.")] = None,
    batch: Batch = None,
    weights: options.Weights = None,
    partial_weights: options.PartialWeights = False,
) -> None:
    """Run an object over any number of examples, and print the means of its scores as JSON."""
    from ocannlc.formats.tensors.arrays import array_suffix, write_arrays
    from ocannlc.runtime.inputs import load_weights, refuse_to_replace_weights
    from ocannlc.train.evaluation import evaluate

    resolve(request)
    if output == streams.STANDARD:
        raise InputError("the means go to standard output, so -o needs a file")
    if output is not None:
        array_suffix(output)
    unit = streams.read(source, "eval", "object")
    settings = resolve(request, unit.settings, running=True)
    program = driver.native(unit, settings)
    if weights is not None:
        load_weights(program, weights, partial=partial_weights)
    if output is not None:
        refuse_to_replace_weights(program, output)
    means, examples = evaluate(program, data, settings, batch, keeps_examples=output is not None)
    if output is not None:
        write_arrays(examples, output)
    streams.write_text(json.dumps(means) + "\n")
