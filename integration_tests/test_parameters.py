"""However a model holds, reads or edits its parameters, the weights are plain PyTorch's."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize

from scenario import WIDTH, Scenario, check, check_native
from together import STAGES, Together


class Case(Scenario):
    pass


class Tied(Case):
    def __init__(self):
        super().__init__()
        self.layers[2].weight, self.layers[2].bias = self.layers[1].weight, self.layers[0].bias
        self.layers.append(self.layers[0])


class Groups(Case):
    def groups(self):
        matrices = [p for p in self.parameters() if p.ndim == 2]
        return [{"params": matrices}, {"params": [self.layers[0].bias], "lr": 0.1, "weight_decay": 0.0}]


class UnusedAndFrozen(Case):
    def __init__(self):
        super().__init__()
        self.layers[1].weight.requires_grad_(False)
        self.layers[0].spare, self.spare = nn.Parameter(torch.ones(5)), nn.Linear(3, 3)


class UnfrozenLater(Case):
    def __init__(self):
        super().__init__()
        self.layers[0].requires_grad_(False)

    def after_step(self, step):
        self.layers[0].requires_grad_(step >= 1)
        self.layers[1].requires_grad_(step != 1)


class TinyAndEmpty(Case):
    def __init__(self):
        super().__init__()
        self.scalar, self.empty = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.ones(0, 3))

    def forward(self, x, rank, step):
        return super().forward(x) * self.scalar + self.empty.sum()


class MemoryFormats(Case):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
        self.layers[0].weight = nn.Parameter(torch.randn(WIDTH, WIDTH).t())
        self.layers[1].weight = nn.Parameter(torch.randn(WIDTH, 2 * WIDTH)[:, ::2])

    def forward(self, x, rank, step):
        assert self.conv.weight.is_contiguous(memory_format=torch.channels_last)
        return super().forward(self.conv(x.view(4, 2, 2, 2)).reshape(4, WIDTH))


class MixedTypes(Case):
    def __init__(self):
        super().__init__()
        self.layers[1].double()
        self.phase = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))
        self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)
        self.mask = nn.Parameter(torch.arange(WIDTH) > 1, requires_grad=False)
        self.half_gain = nn.Parameter(torch.rand(WIDTH).bfloat16(), requires_grad=False)

    def forward(self, x, rank, step):
        x = self.layers[1](self.layers[0](x).double()).float()
        return (torch.fft.fft(x) * self.phase).real[:, self.order] * self.mask * self.half_gain


class Containers(Case):
    def __init__(self):
        super().__init__()
        self.gains = nn.ParameterList(torch.rand(WIDTH) for _ in range(3))
        self.shifts = nn.ParameterDict({"a": torch.rand(WIDTH), "b": torch.rand(WIDTH)})
        self.nested = nn.ModuleDict({"rows": nn.ModuleList([nn.ModuleList([nn.Linear(WIDTH, WIDTH)])])})

    def forward(self, x, rank, step):
        x = self.nested["rows"][0][0](x) * torch.stack(list(self.gains)).prod(0)
        return x + self.shifts["ab"[rank % 2]]


class BuiltInLayers(Case):
    tolerance = 1e-4

    def __init__(self):
        super().__init__()
        self.recurrent = nn.ModuleList([nn.RNN(WIDTH, WIDTH), nn.GRU(WIDTH, WIDTH, 2), nn.LSTM(WIDTH, WIDTH)])
        self.cells = nn.ModuleList([nn.RNNCell(WIDTH, WIDTH), nn.GRUCell(WIDTH, WIDTH)])
        self.norms = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.GroupNorm(2, WIDTH), nn.RMSNorm(WIDTH), nn.PReLU(WIDTH))
        self.convs = nn.Sequential(nn.Conv1d(4, 4, 3), nn.InstanceNorm1d(4, affine=True), nn.ConvTranspose1d(4, 4, 3))
        self.attention, self.bilinear = nn.MultiheadAttention(WIDTH, 2), nn.Bilinear(WIDTH, WIDTH, WIDTH)
        self.transformer = nn.Transformer(WIDTH, 2, 1, 1, 16, dropout=0.0, batch_first=True)
        self.table, self.bag = nn.Embedding(5, WIDTH, padding_idx=0), nn.EmbeddingBag(5, WIDTH)
        self.head = nn.AdaptiveLogSoftmaxWithLoss(WIDTH, 6, [2, 4], div_value=2)

    def forward(self, x, rank, step):
        ids = (torch.arange(4, device=x.device) + rank + step) % 5
        x = x + self.table(ids) + self.bag(ids[:, None])
        for layer in self.recurrent:
            layer.flatten_parameters()
            x = x + layer(x)[0]
        for layer in (*self.cells, self.norms, self.convs):
            x = x + layer(x)
        x = self.bilinear(self.attention(x, x, x)[0], x)
        return self.transformer(x, x) + self.head(x, ids).loss


class Parametrized(Case):
    def __init__(self):
        super().__init__()
        parametrizations.weight_norm(self.layers[0])
        parametrizations.orthogonal(self.layers[1])
        parametrizations.spectral_norm(self.layers[2], n_power_iterations=200)


class ReadFromOutside(Case):
    def forward(self, x, rank, step):
        weight = self.layers[1 + rank % 2].weight
        x = F.linear(self.layers[0](x), weight) / weight.shape[0] * self.layers[2].bias.numel()
        return x @ self.layers[0].weight.T + torch.cat([self.layers[2].bias[:4], self.layers[1].bias[4:]])


class RegulariserOutsideForward(Case):
    def loss(self, call, x, rank, step):
        before = self.layers[0].weight.abs().mean()
        return before + super().loss(call, x, rank, step) + sum(p.square().sum() / p.numel() for p in self.parameters())


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        context.stashed = weight
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ (weight + context.stashed).t() / 2, x.t() @ gradient


class CustomFunction(Case):
    def forward(self, x, rank, step):
        return Product.apply(Product.apply(super().forward(x), self.layers[0].weight), self.layers[1].weight)


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data *= x.new_ones(WIDTH, WIDTH).tril()
        with torch.no_grad():
            self.bias.clamp_(-0.1, 0.1)
        return super().forward(x)


class EditedInForward(Case):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Masked(WIDTH, WIDTH) for _ in range(3))


class EditedBetweenSteps(Case):
    def after_step(self, step):
        for view in [p.data for p in self.parameters()]:
            view.mul_(0.9)
        with torch.no_grad():
            self.layers[0].weight /= self.layers[0].weight.norm()
            torch._foreach_add_(list(self.parameters()), 0.01)
        self.layers[1].weight.data = self.layers[1].weight.data.t().clone()
        nn.init.constant_(self.layers[2].bias, 0.1 * step)


class SwappedAndRestored(Case):
    def after_step(self, step):
        backups = [p.data for p in self.parameters()]
        for param in self.parameters():
            param.data = torch.zeros(param.shape, device=param.device)
        assert not self(torch.ones(WIDTH, device=param.device)).any()
        for param, backup in zip(self.parameters(), backups, strict=True):
            param.data = backup


class Rounding(nn.Linear):
    def forward(self, x):
        backup, self.weight.data = self.weight.data, self.weight.data.round(decimals=1)
        y = super().forward(x)
        self.weight.data = backup
        return y


class SwappedInForward(Case):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Rounding(WIDTH, WIDTH) for _ in range(3))


class ParametrizationRemoved(Case):
    def __init__(self):
        super().__init__()
        parametrize.register_parametrization(self.layers[0], "weight", nn.Softsign())

    def after_step(self, step):
        if step == 1:
            parametrize.remove_parametrizations(self.layers[0], "weight")


class WrappedInNewParameter(Case):
    def loss(self, call, x, rank, step):
        twin = nn.Parameter(self.layers[0].bias, requires_grad=False)
        assert type(twin) is nn.Parameter
        return (call(x) - twin).square().mean()


class RolledBack(Case):
    def after_step(self, step):
        if step == 0:
            self.__dict__["best"] = copy.deepcopy(self.state_dict())
        if step == 2:
            self.load_state_dict(self.best)


class MovingAverageTeacher(Case):
    def after_step(self, step):
        teacher = self.__dict__.get("teacher") or self.__dict__.setdefault("teacher", copy.deepcopy(self.layers))
        with torch.no_grad():
            for slow, fast in zip(teacher.parameters(), self.layers.parameters(), strict=True):
                slow.lerp_(fast, 0.5)

    def loss(self, call, x, rank, step):
        return F.mse_loss(call(x), self.teacher[0](x).detach() if step else x)


class GradientHook(Case):
    def __init__(self):
        super().__init__()
        self.layers[0].weight.register_hook(torch.tril)


class NoOpMoves(Case):
    def after_step(self, step):
        self.to(self.layers[0].weight.device).float().train()


class Scripted(Case):
    def __init__(self):
        super().__init__()
        self.layers[1] = torch.jit.script(self.layers[1])


class Subclass(nn.Parameter):
    def doubled(self):
        return self * 2


class ParameterSubclass(Case):
    def __init__(self):
        super().__init__()
        self.gain = Subclass(torch.rand(WIDTH))

    def forward(self, x, rank, step):
        return super().forward(x) * self.gain.doubled()


ranks = Together((("shared", 2), ("torch", 2), ("deferred", 3), ("shared", 1), ("cuda", 2)))


@ranks.case(kind=Case.__subclasses__(), stage=STAGES)
def matches(kind, stage):
    check(kind, stage)


@ranks.case(kind=Case.__subclasses__(), stage=(1, 3))
def matches_in_a_plain_loop(kind, stage):
    check_native(kind, stage)


@ranks.case(kind=Case.__subclasses__())
def matches_when_split_to_single_weights(kind):
    check(kind, 3, {"stage3_max_live_parameters": 1, "stage3_max_reuse_distance": 1e9})


test_parameters = ranks.test()
