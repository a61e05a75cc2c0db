"""Builds the C++ extension. All other metadata is in pyproject.toml."""

from glob import glob

import numpy
from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

ParallelCompile("OPREG_BUILD_JOBS").install()

setup(
    ext_modules=[
        Pybind11Extension(
            "opreg._C",
            sorted(glob("csrc/*.cpp")),
            depends=[*sorted(glob("csrc/*.h")), "opreg/include/opreg/opreg.h"],
            include_dirs=["opreg/include"],
            cxx_std=17,
            extra_compile_args=["-O2", "-Wall", "-Wextra", "-isystem", numpy.get_include()],
        )
    ],
)
