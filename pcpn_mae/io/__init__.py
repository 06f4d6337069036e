"""Read point clouds and meshes, and write labelled point clouds. See docs/formats.md."""

from pcpn_mae.io.las import write_las
from pcpn_mae.io.meshes import sample_surface
from pcpn_mae.io.paths import atomic_write, find_unused_path
from pcpn_mae.io.ply import make_palette, write_ply
from pcpn_mae.io.readers import SUFFIXES, convert_array_to_scan, is_point_cloud_file, read_scan
from pcpn_mae.io.scan import UNLABELLED, Scan, expand_to_rows

__all__ = [
    "SUFFIXES",
    "UNLABELLED",
    "Scan",
    "atomic_write",
    "expand_to_rows",
    "find_unused_path",
    "is_point_cloud_file",
    "make_palette",
    "read_scan",
    "sample_surface",
    "convert_array_to_scan",
    "write_las",
    "write_ply",
]
