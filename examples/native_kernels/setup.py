"""Builds the plug-ins. They are plain shared libraries, which use nothing of Python's."""

import os
import shlex
import shutil

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

import opreg

NVCC = os.environ.get("CUDACXX") or shutil.which("nvcc")


def plugin(name, source, *flags):
    return Extension(
        f"native_kernels.{name}",
        [f"csrc/{source}"],
        include_dirs=[opreg.get_include()],
        depends=["csrc/checks.hpp", "csrc/vectorise.h"],
        extra_compile_args=["-O3", *flags],
    )


class BuildPlugins(build_ext):
    def get_ext_filename(self, name):
        return os.path.join(*name.split(".")) + ".so"  # One file serves every Python.

    def build_extension(self, extension):
        if not extension.sources[0].endswith(".cu"):
            return super().build_extension(extension)
        library = self.get_ext_fullpath(extension.name)
        os.makedirs(os.path.dirname(library), exist_ok=True)
        flags = [*extension.extra_compile_args, *shlex.split(os.environ.get("CUDAFLAGS", ""))]
        self.spawn(
            [NVCC, "-shared", f"-I{opreg.get_include()}", *flags, *extension.sources, "-o", library]
        )


plugins = [
    plugin("cpu_plugin", "cpu.cpp", "-std=c++17", "-fvisibility=hidden"),
    plugin("axpy_plugin", "axpy.c", "-std=c99", "-fvisibility=hidden"),
]
if NVCC:
    plugins.append(
        plugin("cuda_plugin", "cuda.cu", "-std=c++17", "-Xcompiler=-fPIC,-fvisibility=hidden")
    )

setup(ext_modules=plugins, cmdclass={"build_ext": BuildPlugins})
