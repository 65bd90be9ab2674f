"""Four CPU devices, and programs for a TPU."""

import jax
import keras
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

import budget
import tpu
from tests.on_jax.helpers import X, Y, assert_close, batches, fit, make_model, make_plain
from tpu.backends.jax.backend import JaxBackend
from tpu.backends.jax.call import Call, looked_up
from tpu.backends.jax.devices import Devices
from tpu.backends.jax.executor import Traces
from tpu.backends.jax.input import block_length
from tpu.options import FitOptions
from tpu.tasks import digits, text

# The last batch has 3 examples, which four devices cannot share.
UNEVEN = X[:155], Y[:155]


@pytest.mark.parametrize("make", [make_model, make_plain])
def test_a_run_goes_on_over_another_number_of_devices_and_says_so(make):
    fit(alone := make(), UNEVEN, UNEVEN, max_steps=50, model_dir="alone")
    fit(make(), UNEVEN, UNEVEN, max_steps=10)
    assert tpu.connect(seed=0).num_replicas_in_sync == 4
    result = fit(moved := make(), UNEVEN, UNEVEN, max_steps=50)
    assert not result.exact and "was on 1 cpu and goes on with 4 cpu" in result.changes[0]
    assert_close(moved, alone)
    leaf = moved.weights[0].value if make is make_model else moved.state["weights"]
    assert len(leaf.sharding.device_set) == 4


@pytest.mark.parametrize("make", [np.zeros, jax.numpy.zeros])
def test_a_copy_shares_no_buffer_since_it_will_be_donated(make):
    devices, source = Devices.all(), make((16, 4), "float32")
    copies = [devices.copy(source, devices.replicated) for _ in range(2)]
    shards = [shard for copy in copies for shard in copy.addressable_shards]
    assert len({shard.data.unsafe_buffer_pointer() for shard in shards}) == 8


def test_a_batch_is_split_over_the_devices():
    block = Devices.all().put_block(np.zeros((3, 8, 6)))
    assert [shard.data.shape for shard in block.addressable_shards] == [(3, 2, 6)] * 4


def test_a_keras_distribution_is_respected():
    fit(alone := make_model(), max_steps=30, model_dir="alone")
    mesh = keras.distribution.DeviceMesh((2, 2), ["batch", "model"])
    layouts = keras.distribution.LayoutMap(mesh)
    layouts["hidden/kernel"] = (None, "model")
    keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layouts))
    fit(make_model(), validation=(X, Y), max_steps=10)
    fit(model := make_model(), max_steps=30)
    assert model.get_layer("hidden").kernel.value.addressable_shards[0].data.shape == (6, 4)
    assert_close(model, alone)


def test_shardings_of_ones_own_are_kept():
    fit(alone := make_plain(), max_steps=30, model_dir="alone")
    sharding = NamedSharding(jax.make_mesh((2, 2), ("model", "data")), PartitionSpec(None, "model"))
    for steps in (10, 30, 30):  # The last job only reads the export.
        model = make_plain()
        model.state["weights"] = jax.device_put(model.state["weights"], sharding)
        fit(model, max_steps=steps)
    assert model.state["weights"].addressable_shards[0].data.shape == (6, 2)
    assert_close(model, alone)


def flax_model(nnx, seen):
    import optax

    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
    net = nnx.Linear(6, 4, kernel_init=init, rngs=nnx.Rngs(0))

    def loss_of(net, batch):
        return jax.numpy.mean((net(batch[0]) - batch[1][:, None]) ** 2)

    def step(state, batch):
        seen.append(jax.typeof(batch[0]).sharding.spec[0])
        loss, slopes = nnx.value_and_grad(loss_of)(state[0], batch)
        state[1].update(state[0], slopes)
        return state, {"loss": loss}

    state = net, nnx.Optimizer(net, optax.adam(0.01), wrt=nnx.Param)
    return tpu.JaxModel(state, step, lambda state, batch: {"loss": loss_of(state[0], batch)})


def explicit_model(seen, *, needs_all_rows=False):
    """It names shardings, and gives its weights back with another than they had."""

    def step(state, batch):
        seen.append(jax.typeof(x := batch[0]).sharding.spec[0])
        x = jax.numpy.concatenate([x[:1], x]) if needs_all_rows else x
        square = jax.numpy.dot(x.T, x, out_sharding=jax.P("data"))
        new = state["w"] - 0.01 * jax.numpy.dot(square, state["w"], out_sharding=jax.P())
        new = jax.sharding.reshard(new, jax.P("model"))
        return {"w": new, "key": jax.random.split(state["key"])[0]}, {"loss": new.sum()}

    weights = jax.numpy.ones((6, 4), out_sharding=jax.P(None, "model"))
    state = {"w": weights, "key": jax.random.key(0)}
    return tpu.JaxModel(state, step, lambda state, batch: {"loss": state["w"].sum()})


@pytest.mark.parametrize(
    ("kind", "shape", "form", "rows"),
    [
        ("flax", (2, 2), "fused", "data"),
        ("plain", (1, 1), "xla", "data"),
        ("needs all rows", (2, 2), "xla", None),
    ],
)
def test_inside_set_mesh_a_step_trains_and_resumes_as_under_jit(request, kind, shape, form, rows):
    def make():
        if kind == "flax":
            return flax_model(request.getfixturevalue("nnx"), seen)
        return explicit_model(seen, needs_all_rows=kind != "plain")

    def floats(state):
        return [np.asarray(x) for x in jax.tree.leaves(state) if x.dtype == "float32"]

    seen = []
    with jax.set_mesh(jax.make_mesh(shape, ("data", "model"))):
        state, step = make().state, jax.jit(make().train_step)
        for batch in batches()[:6]:
            state, _ = step(state, batch)
        for steps in (3, 6):
            options = {"max_steps": steps, "shuffle": False, "loop_form": form}
            result = fit(model := make(), validation=(X[:8], Y[:8]), **options)
    assert result.exact and seen[-1] == rows
    for ours, theirs in zip(floats(model.state), floats(state), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tpu": "my-pod"}, "expected tpu=local"),
        ({"strategy": "tpu"}, r"jax\[tpu\]"),
        ({"cpu_devices": 2}, "only inside make_task"),
        ({"backend": "tensorflow"}, "comes too late"),
    ],
)
def test_devices_that_cannot_be_had_are_refused(options, message):
    with pytest.raises(budget.UsageError, match=message):
        tpu.connect(**options)


@pytest.mark.parametrize("chips", [1, 256])
@pytest.mark.parametrize(
    "make_task",
    [lambda: digits.make_task("cnn", 256), lambda: text.make_task(None, 256)],
    ids=["digits", "text"],
)
def test_both_tasks_lower_for_a_tpu(make_task, chips):
    task = make_task()
    backend = JaxBackend(task, FitOptions(), budget.ManualClock())
    source, trainee = backend.source(0), backend.trainee
    batch = source.example
    entries = trainee.build(jax.eval_shape(looked_up, batch, source.arrays))
    devices = Devices(AbstractMesh((chips,), ("batch",), (AxisType.Auto,)))
    leaves = [
        jax.ShapeDtypeStruct(one.shape, one.dtype, sharding=devices.replicated)
        for one in trainee.read()
    ]
    traced = Traces(trainee.train_step, entries, False, devices, source.arrays).of(leaves, batch)
    length = block_length(batch)
    program = Call(
        traced, leaves, batch, source.arrays, length, devices, donates=True, platform="tpu"
    )
    exported = jax.export.export(program.function, platforms=["tpu"])(*program.arguments)
    module = exported.mlir_module()
    assert (exported.platforms, exported.nr_devices) == (("tpu",), chips)
    assert "stablehlo.while" in module and "callback" not in module
