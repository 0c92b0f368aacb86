"""Whether another device plugin or a DRA driver hands out this node's cards too. The node then grants nothing."""

from gpulease_device_plugin.watch import DRA_DRIVER, NodeWatch


def rival_on(watch: NodeWatch, node_name: str) -> str:
    """Says who the rival is and what to do about it, or is empty."""
    if node := watch.nodes.get(node_name):
        if node.rival_resource:
            return f"the node still advertises {node.rival_resource}; stop the device plugin that offers it"
        # A kubelet ignores a limit on a resource that it never had, and that must not let a user close the node.
        running = (pod for pod in watch.pods_on[node_name] if pod.admitted and not pod.finished)
        holders = ((pod, name) for pod in running for name in pod.rival_resources if name in node.rival_resources_known)
        if first := min((f"{pod.namespace}/{pod.name} still holds {name}" for pod, name in holders), default=""):
            return f"pod {first}; wait for it to end, or delete it"
    if watch.has_dra_driver(node_name):
        return f"the DRA driver {DRA_DRIVER} offers this node's GPUs too; take it off the node"
    return ""
