/* A function marked so is compiled once for each vector width, and the loader picks the widest
 * that the machine has. So one wheel is fast everywhere, which -march=native would not give. */
#pragma once

#include <stdint.h> /* Defines __GLIBC__, where that is the C library. */

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif
