"""A Job as Kubernetes manifests."""
