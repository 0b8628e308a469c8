"""Describes the dense MLP and the mixture of experts."""

from shardline_core.errors import SetupError
from shardline_workers.models.axes import Axis, Split
from shardline_workers.models.specs.base import Projection, Spec, check_gain, check_size

MAX_EXPERTS = 512


class Swiglu(Spec, frozen=True):
    """Gives the parameters of the ops' `ClampedSwiglu`."""

    alpha: float
    limit: float


class Mlp(Spec, frozen=True):
    """Describes an MLP."""

    width: int
    activation: str | Swiglu = "silu"
    bias: bool = False
    gated: bool = True  # if not, it has no gate_proj, and its activation is one of the ops' UNGATED
    module: str = "mlp"  # its name in the layer, unless it is a part of an MoE

    def projections(self, hidden: Axis, name: str = "", copies: int = 1, active: int = 1) -> list[Projection]:
        width, name = Split(self.width), name or self.module
        first: dict[str, Axis] = {f"{name}.{each}_proj": width for each in (("gate", "up") if self.gated else ("up",))}
        return [
            Projection(first, hidden, self.bias, copies, active),
            Projection({f"{name}.down_proj": hidden}, width, self.bias, copies, active),
        ]

    def check(self) -> None:
        check_size("intermediate_size", self.width)


class Router(Spec, frozen=True):
    """Describes how a token's experts are chosen and weighted. The ops' `RouterRule` has the details."""

    bias: bool = False  # its matrix has one
    sigmoid: bool = False
    correction: bool = False  # a learned bias takes part in the choice, and not in the weights
    groups: int = 1
    kept_groups: int = 1
    gain: float = 1.0  # multiplies every weight
    weighs_inputs: bool = False
    gates_shared: bool = True  # it also gives the shared expert's weight, which is otherwise 1


class MoE(Spec, frozen=True):
    """Describes a mixture of experts. Every rank holds a slice of every expert, so their work is always even."""

    expert: Mlp
    count: int
    chosen: int  # for each token
    shared: Mlp | None = None  # an expert that every token goes through
    normalized: bool = True  # the chosen experts' weights sum to 1
    routing: Router = Router()
    beside: Mlp | None = None  # Gemma 4's dense MLP. It, the experts and the router then have norms of their own
    latent: int | None = None  # the routed experts work at this width, between two matrices that every rank holds whole

    def projections(self, hidden: Axis) -> list[Projection]:
        """Lists any dense MLP's and then the routed experts'. The router is apart, as it is never quantized."""
        dense = self.beside.projections(hidden) if self.beside else []
        shared = self.shared.projections(hidden, "mlp.shared_expert") if self.shared else []
        routed = self.expert.projections(Axis(self.latent or hidden.size), "mlp.experts.{}", self.count, self.chosen)
        return [*dense, *shared, *self.latent_projections(hidden), *routed]

    def latent_projections(self, hidden: Axis) -> list[Projection]:
        if not self.latent:
            return []
        latent, bias = Axis(self.latent), bool(self.shared and self.shared.bias)
        into = Projection({"mlp.fc1_latent_proj": latent}, hidden, bias)
        return [into, Projection({"mlp.fc2_latent_proj": hidden}, latent, bias, partial=True)]

    def router(self, hidden: Axis) -> Projection:
        shared = {"mlp.shared_expert_gate": Axis(1)} if self.shared and self.routing.gates_shared else {}
        return Projection({"mlp.gate": Axis(self.count)} | shared, hidden, self.routing.bias, precise=True)

    def check(self) -> None:
        router = self.routing
        check_size("number of experts", self.count, most=MAX_EXPERTS)
        check_size("n_group", router.groups, most=max(self.count // 2, 1))
        check_size("topk_group", router.kept_groups, most=router.groups)
        if self.count % router.groups:
            raise SetupError(f"The config's {self.count} experts are not a multiple of its n_group, {router.groups}.")
        check_size("num_experts_per_tok", self.chosen, most=self.count // router.groups * router.kept_groups)
        check_size("moe_intermediate_size", self.expert.width)
        check_size("shared_expert_intermediate_size", self.shared.width if self.shared else 0, least=0)
        check_size("moe_latent_size", 1 if self.latent is None else self.latent)
        check_gain("routed_scaling_factor", router.gain)
        if isinstance(swiglu := self.expert.activation, Swiglu):
            check_gain("swiglu_alpha", swiglu.alpha)
            check_gain("swiglu_limit", swiglu.limit)
