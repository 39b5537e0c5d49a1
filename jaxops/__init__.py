"""Fast fused losses, convolutions, recurrent networks and RMSProp for JAX."""
