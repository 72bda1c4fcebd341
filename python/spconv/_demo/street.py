"""A generated scan: one turn of a 64-beam LiDAR on the roof of a car that approaches a crossroads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from spconv._demo.scan import Points

Floats = NDArray[np.float64]

GROUND = -1.73  # the sensor is at the origin
RANGE = 80.0
ELEVATIONS = np.radians(np.concatenate([np.linspace(2.0, -8.3, 32), np.linspace(-8.8, -24.3, 32)]))
AZIMUTHS = np.linspace(-np.pi, np.pi, 2000, endpoint=False)
HALF_ROAD = 7.0
CROSSING = 20.0  # where the side street meets the x axis
CAR, PERSON, ROAD, SIDEWALK, BUILDING, VEGETATION, TRUNK, POLE = 10, 30, 40, 48, 50, 70, 71, 80  # SemanticKITTI's ids


@dataclass(frozen=True)
class Box:
    """An upright box. `base` is its height above the ground, and `depth` how far rays get into it on average."""

    label: int
    x: float
    y: float
    length: float
    width: float
    height: float
    base: float = 0.0
    yaw: float = 0.0
    depth: float = 0.0
    reflectance: float = 0.3


def street_scan(seed: int = 0) -> Points:
    """About 120,000 points, beam by beam, as in a KITTI file."""
    return labelled_street_scan(seed)[0]


def labelled_street_scan(seed: int) -> tuple[Points, NDArray[np.uint32]]:
    """The points, and what each one lies on, as in a SemanticKITTI label file."""
    rng = np.random.default_rng(seed)
    azimuth, elevation = np.meshgrid(AZIMUTHS, ELEVATIONS)
    rays = np.stack([np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)], -1)
    distance = np.where(rays[..., 2] < 0, GROUND / rays[..., 2], np.inf)
    reflectance = np.full_like(distance, 0.15)
    labels = np.full(distance.shape, ROAD, np.uint32)

    for box in _street(rng):
        columns = _columns_facing(box)
        hit = _cast(rays[:, columns], box, rng)
        nearest = hit < distance[:, columns]
        reflectance[:, columns] = np.where(nearest, box.reflectance, reflectance[:, columns])
        labels[:, columns] = np.where(nearest, box.label, labels[:, columns])
        distance[:, columns] = np.minimum(hit, distance[:, columns])

    returned = (distance < RANGE) & (rng.random(distance.shape) > 0.03)
    count = int(returned.sum())
    xyz = rays[returned] * (distance[returned] + rng.normal(0, 0.02, count))[:, None]
    intensity = np.clip(reflectance[returned] + rng.normal(0, 0.04, count), 0, 1)
    return np.column_stack([xyz, intensity]).astype(np.float32), labels[returned]


def _columns_facing(box: Box) -> NDArray[np.bool_]:
    """The azimuths that meet the circle around a box: most boxes need only a few rays."""
    radius, distance = np.hypot(box.length, box.width) / 2, np.hypot(box.x, box.y)
    spread = np.arcsin(radius / distance) if radius < distance else np.pi
    return np.asarray(np.cos(AZIMUTHS - np.arctan2(box.y, box.x)) >= np.cos(spread))


def _cast(rays: Floats, box: Box, rng: np.random.Generator) -> Floats:
    """How far each ray goes before the box stops it, or infinity: the slab test, in the box's own axes."""
    cos, sin = np.cos(box.yaw), np.sin(box.yaw)
    rotation = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    centre = np.array([box.x, box.y, GROUND + box.base + box.height / 2]) @ rotation
    half = np.array([box.length, box.width, box.height]) / 2
    local = rays @ rotation
    with np.errstate(divide="ignore", invalid="ignore"):
        low, high = (centre - half) / local, (centre + half) / local
    enter, leave = np.minimum(low, high).max(-1), np.maximum(low, high).min(-1)
    stop = enter + rng.exponential(box.depth, enter.shape)
    return np.asarray(np.where((enter > 0) & (stop < leave), stop, np.inf))


def _street(rng: np.random.Generator) -> Iterator[Box]:
    for side in (-1, 1):
        for way in (-1, 1):
            yield from _block(rng, side, way)
    for x, y, yaw in (9, -0.3, 0), (-12, 0.2, 0), (-4, 3.2, 0), (34, 3, 0), (-33, 3.1, 0), (22, -7, 1.5), (18, 9, 1.9):
        yield from _car(rng, x, y, yaw)


def _block(rng: np.random.Generator, side: int, way: int) -> Iterator[Box]:
    """One corner of the crossroads: the pavement, and what stands along it."""

    def spaced(least: float, most: float) -> Iterator[tuple[float, float]]:
        """The middle and the length of each plot, from the corner outwards."""
        start = HALF_ROAD + 3
        while start < RANGE + CROSSING:
            length = rng.uniform(least, most)
            yield CROSSING + way * (start + length / 2), length
            start += length

    yield Box(SIDEWALK, CROSSING + way * (HALF_ROAD + 50), side * (HALF_ROAD + 50), 100, 100, 0.15, reflectance=0.25)
    for near, far in (13, 20), (36, 46):  # two rows of buildings, the second seen through gaps in the first
        for x, length in spaced(12, 24):
            y = side * (rng.uniform(near, far) + 5)
            yield Box(BUILDING, x, y, length * rng.uniform(0.5, 0.8), 10, rng.uniform(6, 15))
    for x, _ in spaced(5.5, 8):
        if rng.random() < 0.45:
            yield from _car(rng, x, side * (HALF_ROAD - 1.1), rng.normal(0, 0.04))
    for x, _ in spaced(14, 16):
        yield Box(POLE, x, side * (HALF_ROAD + 0.5), 0.2, 0.2, 7, reflectance=0.6)
    for x, _ in spaced(8, 16):  # a tree
        y, crown = side * (HALF_ROAD + rng.uniform(2.5, 4)), rng.uniform(2.5, 4)
        yield Box(TRUNK, x, y, 0.35, 0.35, 2)
        yaw = rng.uniform(0, np.pi)
        yield Box(VEGETATION, x, y, crown, crown, crown, base=1.8, yaw=yaw, depth=1.2, reflectance=0.4)
    for x, length in spaced(6, 14):
        if rng.random() < 0.4:  # a hedge
            yield Box(VEGETATION, x, side * (HALF_ROAD + 5), length * 0.7, 1, 1.1, depth=0.3, reflectance=0.4)
        else:
            yield Box(PERSON, x, side * (HALF_ROAD + rng.uniform(1, 3)), 0.35, 0.5, 1.85, yaw=rng.uniform(0, np.pi))


def _car(rng: np.random.Generator, x: float, y: float, yaw: float) -> Iterator[Box]:
    length, paint = rng.uniform(3.9, 4.8), rng.uniform(0.1, 0.8)
    yield Box(CAR, x, y, length, 1.8, 0.7, base=0.25, yaw=yaw, reflectance=paint)
    yield Box(CAR, x, y, length * 0.55, 1.55, 0.55, base=0.95, yaw=yaw, depth=0.15, reflectance=paint / 2)
