"""Log lines about what a player's Unity package means for a behaviour and its checkpoint."""

import logging

from trainer_service.core.specs import BehaviorSpec
from trainer_service.core.unity_package import ENGINE_NAMES

log = logging.getLogger(__name__)


def report_package(spec: BehaviorSpec) -> None:
    """Log the choices that the package version has decided."""
    package = spec.package
    if not package.version:
        return
    if not package.supports_model_format:
        log.warning(
            "%s comes from com.unity.ml-agents %s, which cannot load the models that corral "
            "exports. Upgrade to 2.0 or later in Unity's Package Manager. What is trained now will "
            "load there.",
            spec.name,
            package.version,
        )
    if spec.depends_on_image_order:
        reason = f"as package {package.version} sends them"
        if package.image_order_override:
            reason = (
                "as uncompressed_image_order says. "
                f"Package {package.version} sends {package.native_image_order}"
            )
        log.info(
            "The uncompressed images of %s are read in %s order, %s.",
            spec.name,
            package.image_order,
            reason,
        )
    if spec.depends_on_engine:
        log.info("The models of %s are exported for %s.", spec.name, ENGINE_NAMES[package.engine])


def report_changes(announced: BehaviorSpec, stored: BehaviorSpec) -> None:
    """Warn of each sensor that the player now sends differently from how it was learned."""
    if announced.reorders_images_of(stored):
        log.warning(
            "%s was trained on images read in %s order, and they are now read in %s order. "
            "Unless the Unity package has been upgraded since, it learned from scrambled images "
            "and must relearn them, so its reward will fall at first.",
            announced.name,
            stored.package.image_order,
            announced.package.image_order,
        )
    for now, then in zip(announced.observations, stored.observations, strict=True):
        if now.is_table and not then.is_table:
            log.warning(
                "The sensor %r is a table, but the checkpoint of %s reads it as %s, and goes on "
                "doing so. To learn it as a table, start a new run with --initialize-from.",
                now.name,
                announced.name,
                "a buffer, in which the rows have no order" if then.is_buffer else "an image",
            )
