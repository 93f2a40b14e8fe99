"""Builds a transformer from a checkpoint's tensors, or from their shapes alone."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from drllm_jax.errors import InputError
from drllm_jax.model.families import Spec
from drllm_jax.model.sharding import replica_meshes, sharding
from drllm_jax.model.source import EMBEDDING, HEAD, Source
from drllm_jax.model.transformer import Transformer
from drllm_jax.model.weights import Shape, Wanted, Weights

DTYPES: dict[str, np.dtype] = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": np.dtype(jnp.bfloat16)}


def wanted(spec: Spec) -> list[Wanted]:
    """Every array of the model."""
    found: list[Wanted] = []

    def note(array: Wanted) -> jax.ShapeDtypeStruct:
        found.append(array)
        return jax.ShapeDtypeStruct(array.shape, np.float32)

    spec.build(Weights(note, replica_meshes(jax.process_count(), 1)[0], np.dtype(np.float32)))
    return found


def tensor_shapes(spec: Spec) -> dict[str, Shape]:
    """Every tensor that the model needs, by its Hugging Face name."""
    return {name: shape for array in wanted(spec) for name, shape in array.tensors.items()}


def abstract(spec: Spec, dtype: np.dtype, mesh: Mesh, storage: np.dtype | None = None) -> Transformer:
    """A model without values, for `jax.eval_shape` and for lowering."""

    def shaped(array: Wanted) -> jax.ShapeDtypeStruct:
        kind = (storage or dtype) if array.rule else np.float32
        return jax.ShapeDtypeStruct(array.shape, kind, sharding=sharding(array.rule, array.shape, mesh))

    return spec.build(Weights(shaped, mesh, dtype))


def check_tensors(source: Source, spec: Spec) -> None:
    needed, found = tensor_shapes(spec), dict(source.tensors)
    if spec.tied and HEAD in found and not np.array_equal(found.pop(HEAD).open()[:], found[EMBEDDING].open()[:]):
        # transformers 4 would drop the head, and transformers 5 would use it.
        raise InputError(f"{source.name} sets tie_word_embeddings, but {HEAD} differs from {EMBEDDING}")
    for problem, names in (("missing", needed.keys() - found), ("unused", found.keys() - needed)):
        if names:
            raise InputError(f"{source.name} has {len(names)} {problem} tensor(s), such as {min(names)}")
    for name, shape in needed.items():
        if found[name].shape != shape or found[name].dtype not in DTYPES:
            raise InputError(
                f"{name} of {source.name} is {found[name].dtype} {list(found[name].shape)}, "
                f"but its config.json needs floats of shape {list(shape)}"
            )


def load(source: Source, spec: Spec, dtype: np.dtype, mesh: Mesh, *, widen: bool) -> Transformer:
    """The host holds one array at a time. Without `widen`, float32 products read 16-bit weights as stored."""

    def read(array: Wanted) -> jax.Array:
        whole = array.assemble([source.tensors[name].open()[:] for name in array.tensors])
        kind = np.float32 if not array.rule else dtype if widen or dtype != np.float32 else whole.dtype
        placement = sharding(array.rule, array.shape, mesh)
        return jax.make_array_from_callback(array.shape, placement, lambda at: whole[at].astype(kind, copy=False))

    return spec.build(Weights(read, mesh, dtype))
