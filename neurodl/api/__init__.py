"""The Python API: `compile`, `Program` and `Result`, which connect the compiler, the evaluator and file I/O."""

from neurodl.api.data.legacy_pickles import register_aliases

register_aliases(
    {
        "api.facts.Facts": "api.data.facts.Facts",
        "api.relation._restored": "api.data.relation._unpickle_relation",
        "api.settings.Settings": "api.jobs.settings.JobSettings",
        "extensions.Extension": "library.extensions.Extension",
        "extensions._define_function": "library.extensions._define_function",
        "extensions._define_predicate": "library.extensions._define_predicate",
        "formats.output.Tagging": "io.write.output.TagSpec",
        "runtime.stats.ModelStats": "runtime.reporting.stats.ModelStats",
        "runtime.stats.RuleStats": "runtime.reporting.stats.RuleStats",
        "runtime.stats.Stats": "runtime.reporting.stats.Stats",
    }
)
