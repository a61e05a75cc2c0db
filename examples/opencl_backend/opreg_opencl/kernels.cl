// Built once for each element type T. KIND_B, KIND_I or KIND_F says whether that is bool, an
// integer or a float. Each kernel takes the number of its work items first.

#pragma OPENCL EXTENSION cl_khr_fp64 : enable

#define ITEM                       \
  const long i = get_global_id(0); \
  if (i >= count) return
#define JOIN(a, b) a##b
#define UNSIGNED(type) JOIN(u, type)

// Arithmetic is done in Number, and long sums in Total. Integers wrap around only if unsigned.
#if defined(KIND_F)
typedef T Number;
typedef double Total;
#define LOWEST (-INFINITY)
#define IS_NAN(a) isnan(a)
#elif defined(KIND_I)
typedef UNSIGNED(T) Number;
typedef ulong Total;
#define LOWEST ((T)((Number)1 << (8 * sizeof(T) - 1)))
#define IS_NAN(a) 0
#else
typedef T Number;
typedef ulong Total;
#define LOWEST 0
#define IS_NAN(a) 0
#endif

enum { ADD, SUBTRACT, MULTIPLY, DIVIDE, FMOD, POWER, MAXIMUM, MINIMUM, AND, OR, XOR, LEFT, RIGHT };
enum { FLOOR, RINT, SQRT, EXP, LOG, SIN, COS, ARCTAN, TANH, ERF };
enum { SUM, PRODUCT, GREATEST };
enum { LESS, EQUAL };
enum { TO_BOOL, TO_INT32, TO_INT64, TO_FLOAT32, TO_FLOAT64 };

// Unlike OpenCL's fmax, it keeps a NaN.
T larger(T a, T b) { return a > b || IS_NAN(a) ? a : b; }

#ifndef KIND_F
T whole_power(Number base, Number exponent) {
  Number result = 1;
  for (; exponent; exponent >>= 1, base *= base) {
    if (exponent & 1) result *= base;
  }
  return result;
}
#endif

T apply(long op, T a, T b) {
  switch (op) {
    case ADD: return (Number)a + (Number)b;
    case SUBTRACT: return (Number)a - (Number)b;
    case MULTIPLY: return (Number)a * (Number)b;
    case DIVIDE: return a / b;
    case MAXIMUM: return larger(a, b);
    case MINIMUM: return a < b || IS_NAN(a) ? a : b;
#ifdef KIND_F
    case FMOD: return fmod(a, b);
    case POWER: return pow(a, b);
#else
    case FMOD: return a % b;
    case POWER: return whole_power(a, b);
    case AND: return a & b;
    case OR: return a | b;
    case XOR: return a ^ b;
    case LEFT: return (Number)a << b;
    case RIGHT: return a >> b;
#endif
  }
  return 0;
}

kernel void binary(long count, global T* out, global const T* x, global const T* y, long op) {
  ITEM;
  out[i] = apply(op, x[i], y[i]);
}

kernel void compare(long count, global uchar* out, global const T* x, global const T* y, long op) {
  ITEM;
  out[i] = op == LESS ? x[i] < y[i] : x[i] == y[i];
}

#ifdef KIND_F
kernel void unary(long count, global T* out, global const T* x, long op) {
  ITEM;
  const T a = x[i];
  switch (op) {
    case FLOOR: out[i] = floor(a); break;
    case RINT: out[i] = rint(a); break;
    case SQRT: out[i] = sqrt(a); break;
    case EXP: out[i] = exp(a); break;
    case LOG: out[i] = log(a); break;
    case SIN: out[i] = sin(a); break;
    case COS: out[i] = cos(a); break;
    case ARCTAN: out[i] = atan(a); break;
    case TANH: out[i] = tanh(a); break;
    case ERF: out[i] = erf(a); break;
  }
}
#endif

kernel void choose(long count, global T* out, global const uchar* condition, global const T* x,
                   global const T* y) {
  ITEM;
  out[i] = condition[i] ? x[i] : y[i];
}

kernel void cast(long count, global uchar* out, global const T* x, long to) {
  ITEM;
  switch (to) {
    case TO_BOOL: out[i] = x[i] != 0; break;
    case TO_INT32: ((global int*)out)[i] = x[i]; break;
    case TO_INT64: ((global long*)out)[i] = x[i]; break;
    case TO_FLOAT32: ((global float*)out)[i] = x[i]; break;
    case TO_FLOAT64: ((global double*)out)[i] = x[i]; break;
  }
}

kernel void iota(long count, global T* out) {
  ITEM;
  out[i] = i;
}

// Where element `i` of a dense array lies in a strided one. `layout` has each size and stride.
long place(long i, global const long* layout, long rank, long at) {
  for (long axis = rank - 1; axis >= 0; --axis) {
    at += i % layout[2 * axis] * layout[2 * axis + 1];
    i /= layout[2 * axis];
  }
  return at;
}

kernel void gather(long count, global T* dense, global const T* strided, global const long* layout,
                   long rank, long first) {
  ITEM;
  dense[i] = strided[place(i, layout, rank, first)];
}

kernel void spread(long count, global const T* dense, global T* strided, global const long* layout,
                   long rank, long first) {
  ITEM;
  strided[place(i, layout, rank, first)] = dense[i];
}

kernel void check_range(long count, global uchar* outside, global const long* indices, long last) {
  ITEM;
  if (indices[i] < 0 || indices[i] > last) *outside = 1;
}

// From here on, an array is seen as (before, size, after) around the axis that is worked on.

kernel void take(long count, global T* out, global const T* x, global const long* indices,
                 long picks, long size, long after) {
  ITEM;
  const long row = i / after;
  out[i] = x[(row / picks * size + indices[row % picks]) * after + i % after];
}

// One item goes through all the indices in order, so the last wins and sums need no atomics.
kernel void scatter(long count, global T* out, global const T* updates, global const long* indices,
                    long picks, long size, long after, long adds) {
  ITEM;
  for (long k = 0; k < picks; ++k) {
    global T* target = out + (i / after * size + indices[k]) * after + i % after;
    const T update = updates[(i / after * picks + k) * after + i % after];
#ifdef KIND_B
    *target = adds ? *target | update : update;
#else
    *target = adds ? (T)((Number)*target + (Number)update) : update;
#endif
  }
}

kernel void compact(long count, global long* out, global const uchar* mask,
                    global const long* counts) {
  ITEM;
  if (mask[i]) out[counts[i] - 1] = i;
}

kernel void reduce(long count, global T* out, global const T* rows, long size, long op) {
  ITEM;
  Total total = op == PRODUCT;
  T greatest = LOWEST;
  for (long k = 0; k < size; ++k) {
    const T value = rows[i * size + k];
    total = op == PRODUCT ? total * (Total)value : total + (Total)value;
    greatest = larger(greatest, value);
  }
  out[i] = op == GREATEST ? greatest : (T)total;
}

kernel void cumsum(long count, global T* out, global const T* x, long size, long after) {
  ITEM;
  Total total = 0;
  for (long k = 0, at = i / after * size * after + i % after; k < size; ++k, at += after) {
    total = k ? total + (Total)x[at] : (Total)x[at];
    out[at] = (T)total;
  }
}

bool precedes(T a, T b) { return a < b || (IS_NAN(b) && !IS_NAN(a)); }

// One pass of a stable merge sort. `sorted` orders each run of `width` elements, and is not read
// if that is 1. An element finds its place by a binary search in the run that it is merged with.
kernel void merge(long count, global long* out, global const long* sorted, global const T* x,
                  long size, long after, long width) {
  ITEM;
  const long k = i / after % size, line = i - k * after;
  const long mine = width > 1 ? sorted[i] : k;
  const T value = x[line + mine * after];
  const long pair = k - k % (2 * width);
  const bool is_first = k < pair + width;
  const long other = min(is_first ? pair + width : pair, size);
  long low = other, high = min(other + width, size);
  while (low < high) {
    const long middle = (low + high) / 2;
    const T rival = x[line + (width > 1 ? sorted[line + middle * after] : middle) * after];
    if (is_first ? precedes(rival, value) : !precedes(value, rival)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  out[line + (pair + k % width + low - other) * after] = mine;
}

// An item computes up to 64 neighbouring columns of one row, which vectorises.
kernel void matmul(long count, global T* out, global const T* x, global const T* y, long rows,
                   long inner, long columns) {
  ITEM;
  const long all_rows = count / ((columns + 63) / 64);
  const long row = i % all_rows, first = i / all_rows * 64, width = min(columns - first, 64L);
  global const T* right = y + row / rows * inner * columns + first;
  Number totals[64] = {0};
  for (long k = 0; k < inner; ++k, right += columns) {
    const Number left = x[row * inner + k];
    for (long j = 0; j < width; ++j) totals[j] += left * (Number)right[j];
  }
  for (long j = 0; j < width; ++j) out[row * columns + first + j] = totals[j];
}
