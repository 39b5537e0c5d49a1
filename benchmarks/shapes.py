"""The named shapes. Each family's standard shapes come first, then its awkward ones."""

from typing import NamedTuple


class Rnn(NamedTuple):
    cell: str
    steps: int
    batch: int
    inputs: int
    hidden: int
    bidirectional: bool = False
    ragged: bool = False  # lengths spread evenly up to `steps`: half the batch is padding


class Conv(NamedTuple):
    """With bias and ReLU. A transposed one reads `inputs` channels at `size`, like the others."""

    batch: int
    size: tuple[int, ...]
    inputs: int
    outputs: int
    window: int
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    transposed: bool = False
    channels_first: bool = False
    in_scan: bool = False


class Loss(NamedTuple):
    shape: tuple[int, ...]  # the classes are axis 1


class LinearLoss(NamedTuple):
    tokens: int
    width: int
    classes: int


class Optimizer(NamedTuple):
    arrays: int
    side: int


Shape = Rnn | Conv | Loss | LinearLoss | Optimizer

FAMILIES: dict[str, dict[str, Shape]] = {
    "rnn": {
        "lstm T100 B1 I64 H128": Rnn("lstm", 100, 1, 64, 128),
        "lstm T128 B32 I128 H128": Rnn("lstm", 128, 32, 128, 128),
        "lstm T100 B64 I256 H512": Rnn("lstm", 100, 64, 256, 512),
        "lstm T1000 B8 I16 H32": Rnn("lstm", 1000, 8, 16, 32),
        "gru T128 B32 I128 H256": Rnn("gru", 128, 32, 128, 256),
        "lstm T77 B3 I41 H100 both ways": Rnn("lstm", 77, 3, 41, 100, bidirectional=True),
        "lstm T128 B32 I128 H128 half empty": Rnn("lstm", 128, 32, 128, 128, ragged=True),
        "lstm T50 B1 I300 H650": Rnn("lstm", 50, 1, 300, 650),
        "gru T200 B1 I13 H20": Rnn("gru", 200, 1, 13, 20),
        "tanh T64 B17 I50 H200": Rnn("tanh", 64, 17, 50, 200),
    },
    "rnn-length": {
        f"lstm T{steps} B4 I32 H64": Rnn("lstm", steps, 4, 32, 64) for steps in (100, 1000, 10000)
    },
    "loss": {
        "2048 x 32000": Loss((2048, 32000)),
        "256 x 8192": Loss((256, 8192)),
        "65536 x 128": Loss((65536, 128)),
        "pixels 8 x 21 x 256 x 256": Loss((8, 21, 256, 256)),
        "7 x 50257": Loss((7, 50257)),
        "4099 x 10": Loss((4099, 10)),
        "pixels 1 x 150 x 97 x 131": Loss((1, 150, 97, 131)),
    },
    "linear-loss": {
        "N2048 D256 V32000": LinearLoss(2048, 256, 32000),
        "N4096 D256 V32000": LinearLoss(4096, 256, 32000),
        "N1001 D384 V10007": LinearLoss(1001, 384, 10007),
    },
    "dense-conv": {
        "3x3 B8 56x56 64>64": Conv(8, (56, 56), 64, 64, 3),
        "3x3 B8 14x14 256>256": Conv(8, (14, 14), 256, 256, 3),
        "1x1 B8 56x56 256>64": Conv(8, (56, 56), 256, 64, 1),
        "7x7/2 B8 224x224 3>64": Conv(8, (224, 224), 3, 64, 7, stride=2),
        "3x3/2 B8 56x56 64>128": Conv(8, (56, 56), 64, 128, 3, stride=2),
        "3x3 B1 37x53 35>51": Conv(1, (37, 53), 35, 51, 3),
        "3x3 B1 7x7 512>512": Conv(1, (7, 7), 512, 512, 3),
        "5x5 B3 31x31 24>40": Conv(3, (31, 31), 24, 40, 5),
    },
    "grouped-conv": {
        "depthwise 3x3 B8 56x56 144": Conv(8, (56, 56), 144, 144, 3, groups=144),
        "depthwise 7x7 B8 28x28 192": Conv(8, (28, 28), 192, 192, 7, groups=192),
        "32 groups 3x3 B8 28x28 256": Conv(8, (28, 28), 256, 256, 3, groups=32),
        "depthwise 5x5/2 B1 57x43 72": Conv(1, (57, 43), 72, 72, 5, stride=2, groups=72),
        "3 groups 3x3 B2 19x19 72>120": Conv(2, (19, 19), 72, 120, 3, groups=3),
    },
    "other-conv": {
        "1-D dilated B4 4096 64>64": Conv(4, (4096,), 64, 64, 3, dilation=16),
        "1-D transposed 16/8 B4 512 128>64": Conv(4, (512,), 128, 64, 16, 8, transposed=True),
        "1-D transposed 1024/256 B1 64 512>1": Conv(1, (64,), 512, 1, 1024, 256, transposed=True),
        "1-D 1024/256 B1 17152 1>512": Conv(1, (17152,), 1, 512, 1024, 256),
        "3-D 3x3x3 B2 16x28x28 32>32": Conv(2, (16, 28, 28), 32, 32, 3),
        "first 3x3 B8 28x28 128>128": Conv(8, (28, 28), 128, 128, 3, channels_first=True),
        "first depthwise 3x3 B8 56x56 144": Conv(
            8, (56, 56), 144, 144, 3, groups=144, channels_first=True
        ),
        "first 1-D B1 1024 1000>1000": Conv(1, (1024,), 1000, 1000, 3, channels_first=True),
        "first 1-D B1 1024 1000>1000 in scan": Conv(
            1, (1024,), 1000, 1000, 3, channels_first=True, in_scan=True
        ),
    },
    "rmsprop": {"40 x 512 x 512": Optimizer(40, 512)},
}
