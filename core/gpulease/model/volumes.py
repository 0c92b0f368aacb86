"""The parts of claims, volumes and storage classes that say on which nodes a pod's volumes can be used."""

from collections.abc import Sequence

from msgspec import Struct

from gpulease.model.names import Json


class VolumeClaim(Struct, frozen=True):
    version: int
    volume: str  # empty until it is bound
    storage_class: str

    @classmethod
    def from_json(cls, body: Json) -> "VolumeClaim":
        version, spec = int(body["metadata"]["resourceVersion"]), body["spec"]
        return cls(version, spec.get("volumeName", ""), spec.get("storageClassName") or "")


class Volume(Struct, frozen=True):
    version: int
    terms: Sequence[Json]  # of its node affinity; with none, every node can use it

    @classmethod
    def from_json(cls, body: Json) -> "Volume":
        required = (body["spec"].get("nodeAffinity") or {}).get("required") or {}
        return cls(int(body["metadata"]["resourceVersion"]), required.get("nodeSelectorTerms") or ())


class StorageClass(Struct, frozen=True):
    version: int
    waits_for_pod: bool  # a volume is made only once its pod has a node
    terms: Sequence[Json]  # its allowed topologies, as the terms of a node affinity

    @classmethod
    def from_json(cls, body: Json) -> "StorageClass":
        terms = [
            {"matchExpressions": [{**label, "operator": "In"} for label in topology.get("matchLabelExpressions") or ()]}
            for topology in body.get("allowedTopologies") or ()
        ]
        waits_for_pod = body.get("volumeBindingMode") == "WaitForFirstConsumer"
        return cls(int(body["metadata"]["resourceVersion"]), waits_for_pod, terms)
