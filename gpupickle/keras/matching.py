"""Give each stored array to the layer that owns it.

A file has one group of arrays for each top-level layer. A nested model, such as the template of a
multi-GPU wrapper, has all its arrays in one flat list, and neither clue to their owners suffices:

- The order is trainable first, but standalone Keras does not record that it froze a whole model.
- A variable is named after its layer, but may have gained a number, and layers can be renamed.

So both are read, and what they leave open is refused.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from gpupickle.errors import LoadError, listing, warn
from gpupickle.keras import stock
from gpupickle.keras.archive import Arrays
from gpupickle.keras.graph import Layer

_MOST_GUESSES = 128
_INSIDE_A_LAYER = re.compile(r"(/((for|back)ward_[^/]*|[^/]*_cells?(_\d+)?))+$")
_NUMBERS = re.compile(r"(_\d+)+$")

Owners = list[Layer]  # the owner of each bundle, in the bundles' order


@dataclass
class Bundle:
    """The arrays of one layer."""

    scope: str
    arrays: Arrays = field(default_factory=list)

    def fits(self, leaf: Layer) -> bool:
        return stock.fits(leaf, [array for _, array in self.arrays])


def attach(model: Layer, groups: dict[str, Arrays]) -> None:
    """Share out the groups of a file that holds the model's own config."""
    layers = {layer.name: layer for layer in [*model.leaves(), *model.children]}
    for name, arrays in groups.items():
        if arrays and name not in layers:
            raise LoadError(f"the file has weights for {name!r}, which is not in its model.")
        if arrays:
            _give(layers[name], arrays, is_own_config=True)
    _check_complete(model)


def attach_to_architecture(model: Layer, groups: dict[str, Arrays]) -> None:
    """Share out the groups of a file among layers that are described elsewhere."""
    full = {name: arrays for name, arrays in groups.items() if arrays}
    stems = {_stem(name) for name in full}
    layers = [layer for layer in model.children if _may_hold(layer, stems)]
    if len(full) == 1:
        pairs = [(model if len(layers) != 1 else layers[0], next(iter(full.values())))]
    elif len(full) == len(layers):
        is_by_name = {layer.name for layer in layers} == set(full)
        names = [layer.name for layer in layers] if is_by_name else full
        pairs = [(layer, full[name]) for layer, name in zip(layers, names, strict=True)]
    else:
        raise LoadError(
            f"the file has weights for {len(full)} layers ({listing(list(full))}), but the "
            f"architecture has {len(layers)} ({listing([layer.name for layer in layers])})."
        )
    for layer, arrays in pairs:
        _give(layer, arrays, is_own_config=False)
    _check_complete(model)


def bundles(arrays: Arrays, leaves: list[Layer]) -> list[Bundle]:
    """Gather arrays by the scope in their names, in order of first appearance."""
    names = {leaf.name for leaf in leaves}
    customs = [leaf for leaf in leaves if stock.roles(leaf) is None]
    found: dict[str, Bundle] = {}
    for name, array in arrays:
        scope = name.rpartition("/")[0]
        if scope not in names:
            heads = itertools.accumulate(scope.split("/"), "{}/{}".format)
            owned = (head for head in heads if any(_is_named(head, leaf) for leaf in customs))
            scope = next(owned, _INSIDE_A_LAYER.sub("", scope))
        found.setdefault(scope, Bundle(scope)).arrays.append((name, array))
    return list(found.values())


def _may_hold(layer: Layer, stems: set[str]) -> bool:
    """Whether a layer has arrays. The user's own layers do if the file has their kind of name."""
    if layer.core.graph:
        return any(stock.roles(leaf) != [] for leaf in layer.leaves())
    roles = stock.roles(layer)
    return _stem(layer.name) in stems if roles is None else bool(roles)


def _give(layer: Layer, arrays: Arrays, is_own_config: bool) -> None:
    if not layer.core.graph:
        if not Bundle(layer.name, arrays).fits(layer):
            shapes = listing([f"{name} {array.shape}" for name, array in arrays])
            raise LoadError(f"the {layer.kind} layer {layer.name!r} cannot own {shapes}.")
        layer.arrays = arrays
        return
    found = bundles(arrays, layer.leaves())
    leaves, twins = _holders(layer, found)
    owners = _Puzzle(layer, leaves, found).solve(is_own_config)
    fixed = _fixed_names(arrays, found, owners)
    for leaf, bundle in zip(owners, found, strict=True):
        leaf.arrays = bundle.arrays
        leaf.fixed = sum(name in fixed for name, _ in bundle.arrays)
    for twin, original in twins:
        twin.arrays = original.arrays
        warn(f"The layer {twin.name!r} was shared between models. Each now has its own copy.")


def _fixed_names(arrays: Arrays, found: list[Bundle], owners: Owners) -> set[str]:
    """The arrays that follow the trainable ones, which are stored bundle after bundle."""
    unbroken = [(x, leaf) for b, leaf in zip(found, owners, strict=True) for x, _ in b.arrays]
    names = [name for name, _ in arrays]
    pending = iter(unbroken)
    for index, name in enumerate(names):
        leaf = next((leaf for other, leaf in pending if other == name), None)
        if leaf is None or not leaf.trainable or stock.role_of(name) in stock.STATISTICS:
            return set(names[index:])
    return set()


def _holders(model: Layer, found: list[Bundle]) -> tuple[list[Layer], list[tuple[Layer, Layer]]]:
    """The leaves that own a bundle each, and those that repeat a leaf of another nested model."""
    stems = {_stem(part) for bundle in found for part in [bundle.scope, *bundle.scope.split("/")]}
    leaves = [leaf for leaf in model.leaves() if _may_hold(leaf, stems)]
    if len(leaves) > len(found):
        leaves = [x for x in leaves if stock.roles(x) or any(_is_named(b.scope, x) for b in found)]
    twins = []
    if len(leaves) > len(found):
        first: dict[str, Layer] = {}
        for leaf in leaves:
            original = first.setdefault(leaf.name, leaf)
            twins += [(leaf, original)] if original is not leaf else []
        leaves = list(first.values())
    if len(leaves) != len(found):
        spare = [b.scope for b in found if not any(_is_named(b.scope, x) for x in leaves)]
        bare = [x.name for x in leaves if not any(_is_named(b.scope, x) for b in found)]
        raise LoadError(
            f"the file has weights for {len(found)} layers of {model.name!r}, which has "
            f"{len(leaves)}. Only in the file: {listing(spare)}. "
            f"Only in the model: {listing(bare)}."
        )
    return leaves, twins


@dataclass
class _Puzzle:
    model: Layer
    leaves: list[Layer]
    bundles: list[Bundle]

    def solve(self, is_own_config: bool) -> Owners:
        named, ranked = self.by_name(), self.by_rank()
        guesses = [*(self.frozen_in(x) for x in (named, ranked) if x), *self.guesses()]
        ordered = _distinct(self.checked(self.by_order(frozen)) for frozen in guesses)
        agreeing = [x for x in ordered if all(map(_is_named, self.scopes, x))]
        if len(agreeing) > 1 and ranked == self.by_order(set()):
            # Namesakes, in the order of their making.
            options = [x for x in agreeing if x == ranked]
        elif agreeing:
            options = agreeing
        elif is_own_config:
            options = _distinct([named, *ordered])
        else:  # the architecture need not have the flags, or the numbers, of the run that trained
            options = [ranked] if ranked in ordered else _distinct([named, ranked])
            options = options or _distinct([self.by_elimination(lambda bundle, leaf: True)])
        if len(options) != 1:
            raise self.refusal(options)
        if is_own_config:
            self.restore_flags(options[0])
        return options[0]

    @property
    def scopes(self) -> list[str]:
        return [bundle.scope for bundle in self.bundles]

    def checked(self, owners: Owners) -> Owners:
        return owners if all(map(Bundle.fits, self.bundles, owners)) else []

    def by_name(self) -> Owners:
        return self.by_elimination(lambda bundle, leaf: _is_named(bundle.scope, leaf))

    def by_elimination(self, allows: Callable[[Bundle, Layer], bool]) -> Owners:
        """The one way to pair bundles with leaves that they fit, if there is just one."""
        choices = [{x for x in self.leaves if allows(b, x) and b.fits(x)} for b in self.bundles]
        settled: dict[int, Layer] = {}
        while sure := [index for index, choice in enumerate(choices) if len(choice) == 1]:
            settled[sure[0]] = leaf = choices[sure[0]].pop()
            for choice in choices:
                choice.discard(leaf)
        is_complete = len(settled) == len(choices)
        return [settled[index] for index in sorted(settled)] if is_complete else []

    def by_rank(self) -> Owners:
        """Pair `dense_4, dense_5` with `dense_1, dense_2`: one program, run twice."""
        scopes = sorted(self.scopes, key=rank)
        leaves = sorted(self.leaves, key=lambda leaf: rank(leaf.name))
        owner = dict(zip(scopes, leaves, strict=True))
        if any(_stem(scope) != _stem(leaf.name) for scope, leaf in owner.items()):
            return []
        return self.checked([owner[scope] for scope in self.scopes])

    def by_order(self, frozen: set[Layer]) -> Owners:
        """The order that Keras wrote, if the doubtful layers that were frozen are `frozen`."""

        def split(layer: Layer) -> tuple[Owners, Owners]:
            if not layer.core.graph:
                learns = layer not in frozen if layer.inner else _learns(layer)
                return ([layer], []) if learns else ([], [layer])
            parts = [split(child) for child in layer.core.children]
            first, last = ([x for part in parts for x in part[side]] for side in (0, 1))
            return ([], first + last) if layer in frozen else (first, last)

        first, last = split(self.model)
        wanted = set(self.leaves)
        return [leaf for leaf in first + last if leaf in wanted]

    def doubtful(self) -> list[Layer]:
        """The nested models and the wrappers, whose flags some versions lose or ignore."""
        wanted = set(self.leaves)
        below = [layer for layer in self.model.core.walk() if layer is not self.model.core]
        return [x for x in below if (x.graph or x.inner) and wanted.intersection(x.leaves())]

    def guesses(self) -> Iterator[set[Layer]]:
        doubtful = self.doubtful()
        flagged = {layer for layer in doubtful if not layer.trainable}
        changes = (c for n in range(len(doubtful) + 1) for c in itertools.combinations(doubtful, n))
        return (flagged ^ set(change) for change in itertools.islice(changes, _MOST_GUESSES))

    def frozen_in(self, owners: Owners) -> set[Layer]:
        """The doubtful layers that have nothing in the opening run of trainable layers."""
        place = {leaf: index for index, leaf in enumerate(self.leaves)}
        run: Owners = []
        for leaf in owners:
            if (run and place[leaf] < place[run[-1]]) or not (leaf.inner or _learns(leaf)):
                break
            run.append(leaf)
        return {layer for layer in self.doubtful() if set(run).isdisjoint(layer.leaves())}

    def restore_flags(self, owners: Owners) -> None:
        for layer in self.frozen_in(owners):
            if layer.graph and any(map(_learns, set(layer.leaves()) & set(owners))):
                layer.config["trainable"] = False

    def refusal(self, options: list[Owners]) -> LoadError:
        if options:
            unsure = [x.name for x, *others in zip(*options, strict=True) if set(others) != {x}]
        else:
            unsure = [
                leaf.name
                for leaf in self.leaves
                if sum(_is_named(b.scope, leaf) and b.fits(leaf) for b in self.bundles) != 1
            ]
        return LoadError(
            f"cannot tell which weights of {self.model.name!r} belong to the layers "
            f"{listing(unsure)}: the stored names, shapes and order do not settle it."
        )


def _learns(leaf: Layer) -> bool:
    roles = stock.roles(leaf)
    return leaf.trainable and (roles is None or not stock.STATISTICS.issuperset(roles))


def _is_named(scope: str, leaf: Layer) -> bool:
    """Whether a scope is a leaf's name, but for outer scopes and a number to make it unique."""
    names = (
        {leaf.name, *(layer.name for layer in stock.holders(leaf))} if leaf.inner else [leaf.name]
    )
    spellings = ("/" + scope, "/" + re.sub(r"_\d+$", "", scope))
    return any(spelling.endswith("/" + name) for name in names for spelling in spellings)


def _stem(name: str) -> str:
    """What is left of a name without the parts that vary between runs and between versions."""
    return re.sub(r"[/_]|_v1$", "", _NUMBERS.sub("", name))


def rank(name: str) -> tuple[str, list[int]]:
    numbers = _NUMBERS.search(name)
    return _stem(name), [int(n) for n in numbers[0].split("_")[1:]] if numbers else []


def _distinct(solutions: Iterable[Owners]) -> list[Owners]:
    return [list(x) for x in dict.fromkeys(tuple(x) for x in solutions if x)]


def _check_complete(model: Layer) -> None:
    bare = [leaf.name for leaf in model.leaves() if stock.roles(leaf) and not leaf.arrays]
    if bare:
        raise LoadError(f"the file has no weights for the layers {listing(bare)}.")
