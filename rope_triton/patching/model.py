"""`patch` and `unpatch`."""

from collections import defaultdict

from torch import nn

from rope_triton._core.validators import describe
from rope_triton.patching import discovery, dispatcher, retagging, tagging
from rope_triton.patching.function_probe import Proof
from rope_triton.patching.probing import UnprovenError
from rope_triton.patching.report import PatchReport
from rope_triton.patching.table_probe import Tables, probe_module


def patch(model: nn.Module) -> PatchReport:
    """Make this transformers model rotate q and k with the kernel, wherever that is proven equal.

    Other instances, the weights and the config are untouched, and patching again is harmless.

    Returns:
        What was patched, what was left alone, and why. Print it.

    Raises:
        ValueError: Nothing in the model could be patched.
    """
    unpatch(model)
    modules = discovery.rotary_modules(model)
    sites = discovery.apply_functions(model)
    report = PatchReport()
    proofs = {}
    for site in sites:
        try:
            proofs[site] = dispatcher.prove(site)
        except UnprovenError as reason:
            report.left_alone[str(site)] = str(reason)

    outcomes: dict[tuple[bool, str, str], list[str]] = defaultdict(list)
    pairings: dict[discovery.Site, set[str]] = defaultdict(set)
    for name, module in modules.items():
        try:
            tables = probe_module(module)
            takers = {
                site: found for site, proof in proofs.items() if (found := _pairings(proof, tables))
            }
            if not takers:
                raise UnprovenError("no apply function is a known rotation with its tables")
        except UnprovenError as reason:
            outcomes[False, type(module).__name__, str(reason)].append(name)
            continue
        tagging.attach(module, tagging.Tagger(tables, list(takers)))
        retagging.attach(model.get_submodule(name.rpartition(".")[0]), tables, list(takers))
        outcomes[True, type(module).__name__, _angle_source(tables)].append(name)
        for site, found in takers.items():
            pairings[site] |= found

    for (patched, kind, detail), names in outcomes.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        (report.patched if patched else report.left_alone)[f"{names[0]}{others} ({kind})"] = detail
    for site, proof in proofs.items():
        if site in pairings:
            launches = "q and k in one launch" if proof.signature.rotated == 2 else "a launch each"
            report.patched[str(site)] = f"{' or '.join(sorted(pairings[site]))} pairing, {launches}"
        else:
            report.left_alone[str(site)] = (
                "it is no known rotation with any patched module's tables"
            )

    if not report.patched:
        lacks = "no rotary embedding module" if not modules else "nothing that is proven equal"
        raise ValueError(
            f"model must have RoPE to patch, got a {type(model).__name__} with {lacks}\n"
            f"{report}".rstrip()
        )
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch` on this model alone. Does nothing to a model that is not patched."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {describe(model)}")
    for module in discovery.rotary_modules(model).values():
        tagging.detach(module)
    retagging.detach(model)


def _pairings(proof: Proof, tables: dict[str | None, Tables]) -> set[str]:
    """How the function pairs channels when given such tables; empty if that is not proven."""
    return {
        recipe.pairing
        for (form, rank, _, _), recipe in proof.recipes.items()
        if any(form == known.form and rank in known.ranks for known in tables.values())
    }


def _angle_source(tables: dict[str | None, Tables]) -> str:
    sources = {"exact angles" if known.axes else "the model's tables" for known in tables.values()}
    return " and ".join(sorted(sources))
