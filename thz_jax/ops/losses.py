"""Elementwise, unreduced loss functions."""

import jax
import jax.numpy as jnp
import optax
from jax import Array


def focal_loss(logits: Array, is_object: Array, alpha_object: float, alpha_background: float, gamma: float) -> Array:
    """Computes the sigmoid focal loss −α (1 − p)^γ log p, where p is the predicted probability of the target.

    Args:
      logits: [...].
      is_object: [...] boolean targets.
      alpha_object: α where `is_object` is True.
      alpha_background: α where `is_object` is False.
      gamma: Focusing parameter γ. 0 gives the weighted cross-entropy.

    Returns:
      [...] losses.
    """
    signed_logits = jnp.where(is_object, logits, -logits)
    cross_entropy = jnp.where(is_object, alpha_object, alpha_background) * jax.nn.softplus(-signed_logits)
    if gamma == 0:
        return cross_entropy
    # The lower bound keeps the gradient finite for γ < 1 where p rounds to 1.
    return cross_entropy * jnp.maximum(jax.nn.sigmoid(-signed_logits), 1e-12) ** gamma


def quality_focal_loss(logits: Array, quality: Array) -> Array:
    """Computes the quality focal loss: (σ(logits) − quality)² times the binary cross-entropy.

    Args:
      logits: [...].
      quality: [...] soft targets in [0, 1].

    Returns:
      [...] losses.
    """
    return (jax.nn.sigmoid(logits) - quality) ** 2 * optax.sigmoid_binary_cross_entropy(logits, quality)


def bernoulli_kl_divergence(logits: Array, target_logits: Array) -> Array:
    """Computes KL(σ(target_logits) ‖ σ(logits)): the binary cross-entropy minus the entropy of the target.

    Args:
      logits: [...].
      target_logits: [...].

    Returns:
      [...] divergences, which are 0 where the logits are equal.
    """
    targets = jax.nn.sigmoid(target_logits)
    cross_entropy = optax.sigmoid_binary_cross_entropy(logits, targets)
    target_entropy = optax.sigmoid_binary_cross_entropy(target_logits, targets)
    return cross_entropy - target_entropy


def smooth_l1(errors: Array, sigma: float) -> Array:
    """Computes the smooth L1 loss: (σe)² / 2 where |e| < 1 / σ², and |e| − 1 / (2σ²) elsewhere.

    Args:
      errors: [...] predictions minus targets, e.
      sigma: σ. PyTorch's `beta` is 1 / σ².

    Returns:
      [...] losses.
    """
    return optax.huber_loss(errors, delta=1 / sigma**2) * sigma**2
