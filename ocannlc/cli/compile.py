from ocannlc.cli import codegen, frontend, options, schedule, streams
from ocannlc.harness import pipeline


def command(
    source: frontend.Model = None,
    output: options.Output = streams.STANDARD,
    defines: options.Defines = None,
    weights: options.Weights = None,
    einsum: options.Einsum = None,
    operands: options.Operands = None,
    dims: options.Dims = None,
    backend: options.Backend = None,
    search: options.Search = None,
    budget: options.Budget = None,
    explain: options.Explain = False,
    emit: codegen.Emit = None,
    profile: options.Profile = None,
    sets: options.Sets = None,
    config: options.Config = None,
) -> None:
    """Run every pass in one process: a model to an object."""
    request = options.request(profile, sets, config, backend=backend, schedule_search=search, schedule_budget=budget)
    settings, sizes = options.settings_for(request), options.sizes(dims)
    graph = frontend.read_graph(source, einsum, operands, defines, weights, settings)
    affine = pipeline.lower(pipeline.shapes(graph, settings, sizes), settings)
    codegen.write_code(schedule.scheduled(affine, settings, explain), settings, emit, output)
