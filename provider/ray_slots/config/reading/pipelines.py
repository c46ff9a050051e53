"""The `pipelines` block."""

from __future__ import annotations

from collections.abc import Mapping

from ray_slots.config.reading import schema, values
from ray_slots.model.spec import Api, Pipeline, Stage


def steps(block: schema.ProviderBlock) -> set[str]:
    """In lower case. They are needed before the stages are read, and `read` reports on them."""
    given = (schema.read(schema.PipelineBlock, raw, "", []) for raw in block.pipelines.values())
    return {step.lower() for pipeline in given for step in pipeline.steps or ()}


def read(
    block: schema.ProviderBlock, stages: Mapping[str, Stage], mistakes: list[str]
) -> dict[str, Pipeline]:
    pipelines = {}
    for key, raw in block.pipelines.items():
        path = f"provider.pipelines.{key}"
        given = schema.read(schema.PipelineBlock, raw, path, mistakes)
        name = schema.checked(values.name, key, path, mistakes)
        named = [
            schema.choose(step, stages, f"{path}.steps", "stage", mistakes)
            for step in given.steps or ()
        ]
        if given.api and (given.route or not given.models):
            mistakes.append(
                f"{path}.api: OpenAI's calls go by `models`; give those, and no `route`"
            )
        elif not (given.route or given.models):
            mistakes.append(f"{path}: no request could reach it; give it a `route` or `models`")
        api = Api(given.api) if given.api else None
        pipelines[name] = Pipeline(tuple(filter(None, named)), given.route, given.models, api)
    mistakes += _clashes(pipelines, stages)
    return pipelines


def _clashes(pipelines: Mapping[str, Pipeline], stages: Mapping[str, Stage]) -> list[str]:
    mistakes = []
    earlier: dict[str, Stage | Pipeline] = dict(stages)
    for name, pipeline in pipelines.items():
        path = f"provider.pipelines.{name}"
        if name in stages:
            mistakes.append(f"{path}: a stage has that name too; rename the pipeline")
        for other, found in earlier.items():
            if pipeline.route and pipeline.route == found.route:
                mistakes.append(f"{path}.route: is also the route of {other}; change one")
            for model in sorted(set(pipeline.models) & set(found.models)):
                mistakes.append(f"{path}.models: {model} is also a model of {other}; keep one")
        earlier[name] = pipeline
    return mistakes
