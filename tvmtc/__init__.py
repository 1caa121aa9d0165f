"""Tune convolutions onto NVIDIA tensor cores with TVM, and prove that they run there."""

__version__ = "0.1.0"

_HOMES = {
    "api.comparing": ("compare",),
    "api.deploying": ("bundle", "triton_repository"),
    "api.explaining": ("explain_files", "explain_program"),
    "api.inspecting": ("inspect",),
    "api.libraries": ("export", "relax_pass"),
    "api.logs": ("log_best", "log_merge", "log_prune", "log_show", "log_trials"),
    "api.models": ("sample", "tasks"),
    "api.running": ("check", "load", "run"),
    "api.runs": ("html_report", "read_report"),
    "api.selftest": ("selftest",),
    "api.serving": ("serve",),
    "api.targets": ("cards",),
    "api.tuning": ("doctor", "tune"),
    "errors": ("UserError",),
    "exporting.running.runtime": ("Model",),
    "kernels.outside": ("Template", "register_template"),
    "workload.conv": ("Conv",),
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> object:
    """Each name is imported on first use, so that `import tvmtc` is instant. __init__.pyi has their types."""
    import importlib

    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"tvmtc.{module}"), name)
    raise AttributeError(f"module 'tvmtc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
