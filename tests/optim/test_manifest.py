"""`from_record` on manifests that someone has changed, and given the right checksum."""

import json
import random
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import RmsPropMomentumState, RmsPropState
from tests.fuzzing import capped

PARAMS = {"a": [np.ones((2, 3), np.float32), np.ones(0, np.float32)], "z": (np.complex64(1j), None)}
JUNK = [None, True, -1, 0, 1, 3, 2**40, 10**30, 1.5, "", "x", "buf_0", "float32", "int4", "object"]
JUNK += ["builtins:dict", "os:system", "[[[", "[1, 'a']", [], {}, [0, 2**40], ["x", 800_000_000]]


def fresh(precision="full"):
    return jaxops.rmsprop(0.1, centered=True).init(PARAMS).to_record(precision)


def forged(record, manifest):
    """`record` with this manifest and, as docs/rmsprop.md specifies it, its checksum."""
    data = manifest if isinstance(manifest, bytes) else json.dumps(manifest).encode()
    names, checksums = sorted(record.keys() - {"version", "checksums"}), record["checksums"].copy()
    checksums[names.index("manifest")] = zlib.crc32(f"uint8:{len(data)}:".encode() + data)
    return record | {"manifest": np.frombuffer(data, np.uint8), "checksums": checksums}


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.parametrize(
    "manifest",
    [
        b"[" * 100_000,
        b'{"arrays":{"a":{"shape":["x",800000000]}}}',
        b'{"kind":"RmsPropState","trees":{"count":"a"},'
        b'"arrays":{"a":{"dtype":"int32","shape":["x",800000000]}}}',
        b'{"kind":"RmsPropState","trees":{},"arrays":{}}',
        b"9" * 100_000,
        b"\xff",
    ],
    ids=lambda manifest: ascii(manifest[-20:]),
)
def test_a_hostile_manifest_is_refused_at_once(manifest):
    record = fresh()
    with capped(2, memory=2**21):
        with pytest.raises(ValueError, match="'manifest' does not match its checksum"):
            RmsPropState.from_record(record | {"manifest": np.frombuffer(manifest, np.uint8)})
        with pytest.raises(ValueError, match="record is damaged"):
            RmsPropState.from_record(forged(record, manifest))


@pytest.mark.parametrize("rounds", [1000, pytest.param(30_000, marks=pytest.mark.slow)])
def test_a_fuzzed_manifest_gives_a_state_or_a_value_error(rounds):
    rng, records, results = random.Random(rounds), [fresh("half"), fresh("double")], 0
    for _ in range(rounds):
        record = rng.choice(records)
        manifest = json.loads(record["manifest"].tobytes())
        everywhere = list(places(manifest))
        (node, key), (other, at) = rng.sample(everywhere, 2)
        node[key] = json.loads(json.dumps(rng.choice([other[at], *rng.sample(JUNK, 2)])))
        if rng.random() < 0.1:
            del node[key]
        with capped(2, memory=2**21):
            try:
                state = RmsPropState.from_record(forged(record, manifest))
            except ValueError:
                continue
        results += 1
        assert len(jax.tree.leaves(state)) == len(manifest["arrays"])
    assert rounds / 50 < results < rounds / 2


def test_the_deepest_tree_that_is_written_can_be_read():
    tree = np.ones(1, np.float32)
    for _ in range(128):
        tree = [tree]
    assert RmsPropMomentumState.from_record(RmsPropMomentumState(tree).to_record()).buf == tree
    with pytest.raises(ValueError, match="nested more than 128 deep"):
        RmsPropMomentumState([tree]).to_record()


@pytest.mark.slow
def test_ten_times_a_large_models_leaves():
    tree = {f"layer_{n}": {"w": jnp.ones(2), "b": jnp.ones(1)} for n in range(25_000)}
    record = RmsPropMomentumState(tree).to_record()
    with capped(30):
        assert len(RmsPropMomentumState.from_record(record).buf) == 25_000
