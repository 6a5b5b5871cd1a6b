"""apex's optimizers, with its defaults and its layout of state, and its old mixed precision.

Their methods are patched into the real classes too, so they use nothing but the real attributes.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, required

from gpupickle.backends.fused.modules import refuse
from gpupickle.backends.fused.saved import Named
from gpupickle.errors import GPUPickleError

# The options that are attributes, and so are left out when one of apex's own is pickled.
_UNSAVED = {"adam_w_mode": 1, "use_nvlamb": False, "wd_after_momentum": False}


class _Optimizer(Optimizer, metaclass=Named):
    """Without `set_grad_none`, apex's `zero_grad` calls torch's, which also sets them to None."""

    def __getstate__(self) -> dict[str, Any]:
        options = {name: vars(self)[name] for name in _UNSAVED if name in vars(self)}
        return {**super().__getstate__(), **options}


def _option(optimizer: Any, name: str) -> Any:
    """One of the unsaved options. Each says how weight decay acts."""
    matters = name == "use_nvlamb" or any(group["weight_decay"] for group in optimizer.param_groups)
    if matters and not hasattr(optimizer, name):
        raise GPUPickleError(
            f"apex left {name} out of the pickle of this {type(optimizer).__name__}, and the step "
            f"depends on it. Set that attribute; apex's default is {_UNSAVED[name]}"
        )
    return getattr(optimizer, name, _UNSAVED[name])


def _loss(closure: Callable[[], Any] | None) -> Any:
    return None if closure is None else closure()


def _trained(group: dict[str, Any]) -> list[Any]:
    return [each for each in group["params"] if each.grad is not None]


def _adam_updates(
    optimizer: Any, group: dict[str, Any], dtype: Any = None, clip: Any = 1.0
) -> Iterator[tuple[Any, Any]]:
    """Advance a group's moments, and give each of its weights with the direction of its step.

    The count of steps is the group's, and not each weight's as in torch.
    """
    is_decoupled = _option(optimizer, "adam_w_mode")
    group["step"] = group.get("step", 0) + 1
    (beta1, beta2), decay = group["betas"], group["weight_decay"]
    count = int(group["step"])
    share = 1 - beta1 if group.get("grad_averaging", True) else 1
    bias1, bias2 = (1 - beta**count if group["bias_correction"] else 1 for beta in (beta1, beta2))
    for weight in _trained(group):
        state, values, grad = optimizer.state[weight], weight.float(), weight.grad.float() / clip
        if not state:
            state["exp_avg"] = torch.zeros_like(weight, dtype=dtype)
            state["exp_avg_sq"] = torch.zeros_like(weight, dtype=dtype)
        grad = grad if is_decoupled else grad + decay * values
        mean = beta1 * state["exp_avg"].float() + share * grad
        square = beta2 * state["exp_avg_sq"].float() + (1 - beta2) * grad * grad
        state["exp_avg"].copy_(mean)
        state["exp_avg_sq"].copy_(square)
        update = mean / bias1 / ((square / bias2).sqrt() + group["eps"])
        yield weight, update + decay * values if is_decoupled else update


class FusedAdam(_Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        refuse("FusedAdam", amsgrad=amsgrad, master_weights=master_weights)
        rate = torch.tensor(lr) if capturable else lr
        defaults = {"lr": rate, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        Optimizer.__init__(self, params, {**defaults, "bias_correction": bias_correction})
        self.adam_w_mode, self.set_grad_none = int(adam_w_mode), set_grad_none

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        refuse("FusedAdam", master_weights=getattr(self, "master_weights", False))
        loss = _loss(closure)
        with torch.no_grad():
            for group in self.param_groups:
                for weight, update in _adam_updates(self, group, torch.float32):
                    weight.sub_(group["lr"] * update)
        return loss


class FusedLAMB(_Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        refuse("FusedLAMB", amsgrad=amsgrad)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        more = {"grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm}
        Optimizer.__init__(self, params, {**defaults, "bias_correction": bias_correction, **more})
        self.adam_w_mode, self.use_nvlamb = int(adam_w_mode), use_nvlamb
        self.set_grad_none = set_grad_none

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Adam on gradients that are clipped together, with each step scaled to its weight."""
        loss = _loss(closure)
        with torch.no_grad():
            grads = (each.grad for group in self.param_groups for each in _trained(group))
            total = sum(float(grad.float().norm()) ** 2 for grad in grads) ** 0.5
            clip = max(1.0, total / self.defaults["max_grad_norm"])
            scaled = [g["weight_decay"] or _option(self, "use_nvlamb") for g in self.param_groups]
            for group, is_scaled in zip(self.param_groups, scaled, strict=True):
                for weight, update in _adam_updates(self, group, clip=clip):
                    size, length = weight.float().norm(), update.norm()
                    ratio = size / length if is_scaled and size and length else 1
                    weight.sub_(group["lr"] * ratio * update)
        return loss


class FusedSGD(_Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("nesterov needs a momentum, and no dampening")
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening}
        more = {"weight_decay": weight_decay, "nesterov": nesterov}
        Optimizer.__init__(self, params, {**defaults, **more})
        self.wd_after_momentum, self.set_grad_none = wd_after_momentum, set_grad_none
        self.materialize_master_grads = materialize_master_grads

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss, is_after = _loss(closure), _option(self, "wd_after_momentum")
        with torch.no_grad():
            for group in self.param_groups:
                for weight in _trained(group):
                    grad, decay = weight.grad.float(), group["weight_decay"] * weight.float()
                    update = _with_momentum(
                        group, self.state[weight], weight, grad if is_after else grad + decay
                    )
                    weight.sub_(group["lr"] * (update + decay if is_after else update))
        return loss


def _with_momentum(group: dict[str, Any], state: dict[str, Any], weight: Any, grad: Any) -> Any:
    momentum, speed = group["momentum"], grad
    if "momentum_buffer" in state:
        speed = momentum * state["momentum_buffer"].float() + (1 - group["dampening"]) * grad
    kept = state.setdefault("momentum_buffer", torch.zeros_like(weight))
    if not momentum:
        return grad
    kept.copy_(speed)
    return grad + momentum * speed if group["nesterov"] else speed


# apex.amp. Like `autocast` in a redirect it lowers nothing, so there is no loss to scale. But
# with a dynamic scale it also skips a step whose gradients are not finite, and so does this.

_SCALES = {"O0": 1.0, "O1": "dynamic", "O2": "dynamic", "O3": 1.0}
_GUARDED: "weakref.WeakSet[Any]" = weakref.WeakSet()  # the optimizers whose scale is dynamic


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    *,
    keep_batchnorm_fp32: Any = None,
    master_weights: Any = None,
    loss_scale: Any = None,
    min_loss_scale: Any = None,
    max_loss_scale: Any = None,
    num_losses: int = 1,
    verbosity: int = 1,
    **others: Any,
) -> Any:
    refuse("amp.initialize", **others)
    if enabled and opt_level not in _SCALES:
        raise RuntimeError(f"opt_level must be one of {', '.join(_SCALES)}, not {opt_level!r}")
    if enabled and (loss_scale or _SCALES[opt_level]) == "dynamic":
        _GUARDED.update(_listed(optimizers or []))
    return models if optimizers is None else (models, optimizers)


def _listed(optimizers: Any) -> list[Any]:
    return list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]


@contextlib.contextmanager
def scale_loss(
    loss: Any,
    optimizers: Any,
    loss_id: int = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Any]:
    yield loss
    guarded = [each for each in _listed(optimizers) if each in _GUARDED]
    grads = (x.grad for each in guarded for x in master_params(each) if x.grad is not None)
    if not (
        delay_unscale or delay_overflow_check or all(x.float().sum().isfinite() for x in grads)
    ):
        for each in guarded:
            _skip_a_step(each)


def _skip_a_step(optimizer: Any) -> None:
    def skip(closure: Any = None) -> None:
        optimizer.step = step

    step = getattr(optimizer.step, "in_place_of", optimizer.step)  # if it is to be skipped already
    vars(skip)["in_place_of"], optimizer.step = step, skip


def master_params(optimizer: Any) -> Iterator[Any]:
    return (each for group in optimizer.param_groups for each in group["params"])


def state_dict() -> dict[str, Any]:
    return {}


def load_state_dict(state_dict: dict[str, Any]) -> None:
    """All that it has is the scales of the losses."""
