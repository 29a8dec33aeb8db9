"""The trainer's side of `verify`: says what an engine should hold after an update, without moving a weight.

manifest = manifest_of(model)             # on every rank, if the model is sharded
if rank == 0:
    publish(manifest, weight_version=step)
"""

from weighbridge.checker.errors import BadInput
from weighbridge.checker.verify.reference.manifest import Manifest
from weighbridge.client import Client
from weighbridge.trainer.models import manifest_of
from weighbridge.trainer.recorder import ManifestRecorder

__all__ = ["ManifestRecorder", "manifest_of", "publish"]


def publish(
    manifest: Manifest,
    weight_version: str | int,
    *,
    run: str = "",
    replace: bool = False,
    client: Client | None = None,
    address: str | None = None,
) -> None:
    """Stores a manifest in the daemon, under the weight version that engines will report once they hold it."""
    if client is None:
        with Client(address) as own:
            own.publish_manifest(manifest.to_document(), str(weight_version), run=run, replace=replace)
    elif address is not None:
        raise BadInput("pass a client or an address, not both")
    else:
        client.publish_manifest(manifest.to_document(), str(weight_version), run=run, replace=replace)
