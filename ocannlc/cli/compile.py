from ocannlc import driver
from ocannlc.cli import codegen, frontend, options, streams
from ocannlc.cli.groups import Passes, with_groups


@with_groups
def command(
    source: frontend.Model = None,
    output: options.Output = streams.STANDARD,
    weights: options.Weights = None,
    partial_weights: options.PartialWeights = False,
    einsum: options.Einsum = None,
    operands: options.Operands = None,
    *,
    passes: Passes,
    explain: options.Explain = False,
    emit: codegen.Emit = None,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Run every pass in one process: a model to an object. `grad` runs if one of its options is given."""
    settings, sizes = options.settings_for(passes.request(profile, sets, config)), options.sizes(passes.dims)
    graph = frontend.read_graph(source, einsum, operands, passes.defines, weights, partial_weights, settings)
    shaped = driver.grad_if_asked(driver.shapes(graph, settings, sizes), settings, passes.wrt or ())
    schedule_options = driver.ScheduleOptions(passes.lock, passes.locked, explain)
    scheduled = driver.schedule(driver.lower(shaped, settings), settings, schedule_options)
    codegen.write_code(scheduled, settings, emit, output)
