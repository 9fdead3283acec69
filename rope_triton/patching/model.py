"""`patch`, `unpatch` and `report_of`."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from rope_triton._core.validators import describe
from rope_triton.patching import (
    discovery,
    dispatcher,
    frequencies,
    norm_probe,
    norming,
    prep,
    replacements,
    rewriting,
    tagging,
)
from rope_triton.patching.discovery import Method, Site
from rope_triton.patching.function_probe import Proof
from rope_triton.patching.probing import UnprovenError
from rope_triton.patching.report import PatchReport
from rope_triton.patching.retagging import Retagger
from rope_triton.patching.table_probe import Tables, probe_module

TABLES = "the model's tables"


def patch(model: Any) -> PatchReport:
    """Make a model norm and rotate q and k with the kernel, wherever that is proven equal.

    Other instances, the weights and the config are untouched, and patching again is harmless.

    Args:
        model: A transformers model, a diffusers transformer, or a diffusers pipeline.

    Returns:
        What was patched, what was left alone, and why. It goes on to count the model's calls.

    Raises:
        ValueError: No rotation in the model could be patched.
    """
    parts, has_rope = _parts(model), False
    report = _emptied_report(parts.values())
    try:
        for prefix, part in parts.items():
            _strip(part)
            has_rope |= _Patcher(part, prefix, report).run()
    except BaseException:  # leave nothing half patched
        unpatch(model)
        raise
    if not report.patched:
        lacks = "nothing that is proven equal" if has_rope else "no rotary embedding module"
        raise ValueError(
            f"model must have RoPE to patch, got a {type(model).__name__} with {lacks}\n"
            f"{report}".rstrip()
        )
    return report


def unpatch(model: Any) -> None:
    """Undo `patch` on this model alone. Does nothing to a model that is not patched."""
    for part in _parts(model).values():
        _strip(part)
        for module in part.modules():
            if (keeper := vars(module).pop(frequencies.ATTRIBUTE, None)) is not None:
                for name, x in frequencies.buffers_of(module).items():
                    module._buffers[name] = keeper.as_cast(name, x)


def report_of(model: Any) -> PatchReport:
    """The report that counts a patched model's calls, which for a copy is the copy's own."""
    for part in _parts(model).values():
        for module in part.modules():
            for holder in (vars(module).get(rewriting.ATTRIBUTE), *module._forward_hooks.values()):
                if isinstance(holder, (prep.Prep, tagging.Tagger)):
                    return holder.report
    raise ValueError(f"model must be patched, got a {type(model).__name__} that is not")


def _parts(model: Any) -> dict[str, nn.Module]:
    """By the prefix of their modules' names."""
    if isinstance(model, nn.Module):
        return {"": model}
    components = getattr(model, "components", None)
    if not isinstance(components, dict):
        raise TypeError(
            f"model must be a torch.nn.Module, got {describe(model)}; "
            "a diffusers pipeline will do too"
        )
    return {f"{name}.": x for name, x in components.items() if isinstance(x, nn.Module)}


def _emptied_report(parts: Iterable[nn.Module]) -> PatchReport:
    """That of an earlier `patch`, which its caller may still hold; or a new one."""
    owners = (getattr(x, "__self__", None) for part in parts for x in part._forward_hooks.values())
    report = next((x for x in owners if isinstance(x, PatchReport)), PatchReport())
    report.clear()
    return report


def _strip(model: nn.Module) -> None:
    """All but the fp32 frequencies, which a second `patch` might not find again."""
    for module in model.modules():
        vars(module).pop(norm_probe.ATTRIBUTE, None)
        if (layer := vars(module).pop(rewriting.ATTRIBUTE, None)) is not None:
            replacements.release(layer)
        for hooks, flags in (
            (module._forward_hooks, module._forward_hooks_with_kwargs),
            (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs),
        ):
            for key, hook in list(hooks.items()):
                kinds = (tagging.Tagger, frequencies.Keeper, Retagger, PatchReport)
                if isinstance(getattr(hook, "__self__", hook), kinds):
                    del hooks[key]
                    flags.pop(key, None)
                    replacements.release(hook)
        tagging.unmark(module)


class _Patcher:
    """Patches one model, or one part of a pipeline."""

    def __init__(self, model: nn.Module, prefix: str, report: PatchReport) -> None:
        self.model, self.prefix, self.report = model, prefix, report
        self.layers = discovery.layers(model)
        self.rotaries = discovery.rotary_modules(model)
        self.proofs: dict[Site, Proof] = {}
        self.rewritten: dict[Method, rewriting.Rewritten] = {}

    def run(self) -> bool:
        """Whether the model has anything that looks like RoPE."""
        unreadable = {}
        for method in {x: None for _, methods in self.layers.values() for x in methods}:
            try:
                self.rewritten[method] = prep.rewritten(method)
            except UnprovenError as reason:
                unreadable[str(method)] = f"{reason}, so only unedited tables reach the kernel"
        called = {site for found in self.rewritten.values() for site in found.sites.values()}
        sites = sorted({*called, *discovery.apply_functions(self.model)})
        for site in sites:
            with self.leaving_alone(str(site)):
                self.proofs[site] = dispatcher.prove(site)
        if not (sites or self.rotaries):
            return False

        self.report.left_alone |= unreadable
        reached = called & set(self.proofs)
        wrapped = self.patch_rotaries(reads_tables=bool(reached))
        reached |= wrapped
        for site, proof in self.proofs.items():
            if site in reached:
                angles = "" if site in wrapped else f", with {TABLES}"
                self.report.patched[str(site)] = _describe_function(proof) + angles
            else:
                self.report.left_alone[str(site)] = "no call of it with proven tables was found"
        if reached:
            self.patch_layers()
            self.model.register_forward_hook(self.report.warn_if_idle)
        return True

    @contextlib.contextmanager
    def leaving_alone(self, name: str) -> Iterator[None]:
        try:
            yield
        except UnprovenError as reason:
            self.report.left_alone[name] = str(reason)

    def key(self, names: list[str]) -> str:
        return self.prefix + names[0] + (f" and {len(names) - 1} more" if names[1:] else "")

    def patch_rotaries(self, reads_tables: bool) -> set[Site]:
        """Returns the functions that take tagged tables."""
        wrapped: set[Site] = set()
        outcomes: dict[tuple[bool, str, str], list[str]] = defaultdict(list)
        for name, module in self.rotaries.items():
            try:
                tables = probe_module(module)
                takers = [site for site, proof in self.proofs.items() if _takes(proof, tables)]
                takers = [site for site in takers if "." not in site.name]
                if not takers:
                    raise UnprovenError("no apply function is a known rotation with its tables")
            except UnprovenError as reason:
                why = str(reason) if self.proofs else "no apply function was proven for its tables"
                outcome = (True, TABLES) if reads_tables else (False, why)
            else:
                # First, so that another hook that returns new tables thereby drops the tag.
                tagger = tagging.Tagger(tables, takers, self.report)
                module.register_forward_hook(tagger, with_kwargs=True, prepend=True)
                tagging.mark(module)
                wrapped.update(takers)
                sources = {"exact angles" if known.axes else TABLES for known in tables.values()}
                outcome = True, " and ".join(sorted(sources))
            outcomes[(*outcome, type(module).__name__)].append(name)

        for (is_patched, detail, kind), names in outcomes.items():
            key = f"{self.key(names)} ({kind})"
            (self.report.patched if is_patched else self.report.left_alone)[key] = detail
            for name in names if is_patched else ():
                _keep_frequencies(self.rotaries[name], (self.report, key, detail))
        return wrapped

    def patch_layers(self) -> None:
        norms: dict[str, Any] = {}
        for name, (module, methods) in self.layers.items():
            if methods := [method for method in methods if method in self.rewritten]:
                vars(module)[rewriting.ATTRIBUTE] = prep.Prep(methods, self.report)
                self.report.layers += 1
            called = {x for method in methods for x in self.rewritten[method].norms}
            for attribute in sorted(called, reverse=True):  # q before k
                norm = getattr(module, attribute, None)
                if isinstance(norm, nn.Module) and not isinstance(norm, nn.Identity):
                    norms[f"{name}.{attribute}".lstrip(".")] = norm

        outcomes: dict[tuple[bool, str], list[str]] = defaultdict(list)
        for name, found in zip(norms, norm_probe.probe_norms(norms.values()), strict=True):
            norm, kind = norms[name], type(norms[name]).__name__
            if isinstance(found, norm_probe.NormProof):
                vars(norm)[norm_probe.ATTRIBUTE] = found
            reason = found if isinstance(found, str) else norming.why_not_fused(norm)
            outcomes[reason is None, f"{reason or f'fused {found}'} ({kind})"].append(name)
        for (is_fused, detail), names in outcomes.items():
            (self.report.patched if is_fused else self.report.left_alone)[self.key(names)] = detail


def _keep_frequencies(module: nn.Module, line: tuple[PatchReport, str, str]) -> None:
    # Other modules may give their tables the dtype of their frequencies.
    takes_fp32 = hasattr(module, "_unmarked") or type(module).__module__.startswith("transformers.")
    if takes_fp32 and frequencies.buffers_of(module):
        frequencies.keep(module, line)
        tagging.mark(module)


def _takes(proof: Proof, tables: dict[str | None, Tables]) -> bool:
    return any(
        recipe.form == known.form and len(recipe.table_layout) in known.ranks
        for recipes in proof.recipes.values()
        for recipe in recipes
        for known in tables.values()
    )


def _describe_function(proof: Proof) -> str:
    recipes = [recipe for recipes in proof.recipes.values() for recipe in recipes]
    pairings = " or ".join(sorted({recipe.pairing for recipe in recipes}))
    backwards = ", turning backwards" if all(recipe.inverse for recipe in recipes) else ""
    launches = "q and k in one launch" if proof.signature.rotated == 2 else "a call for each tensor"
    return f"{pairings} pairing{backwards}, {launches}"
