// One XLA FFI handler for every kernel. _native.py builds it, and writes its plans.
//
// A plan is an array of int64: the process, the device's type, whether a rendezvous follows, the
// kernel, its context, the number of its values, and that of all values, nested ones too. Then come
// the op's name and the kernel's values. Each is a tag and a payload, and the items of a list
// follow it. A rendezvous has no kernel, its site for a context, and the number of devices for a
// count.

#include <opreg/opreg.h>
#include <xla/ffi/api/c_api.h>

#include <cfenv>
#include <cstring>
#include <exception>
#include <string>
#include <vector>

extern "C" {
OPREG_EXPORT int64_t opreg_xla_process = 0;
}

namespace {

enum { kOperand = -1, kResult = -2, kNumber = -3 };
enum { kProcess, kDeviceType, kWillMeet, kKernel, kContext, kCount, kAllValues, kFirstValue };

// The vectors get their whole size first, as the values point into them.
struct Reader {
  const XLA_FFI_CallFrame& frame;
  const int64_t* word;
  OpregDevice device;
  std::vector<OpregValue> values;
  std::vector<OpregTensor> tensors;
  std::vector<int64_t> strides;

  static const XLA_FFI_Buffer& buffer(void** buffers, int64_t index) {
    return *static_cast<const XLA_FFI_Buffer*>(buffers[index]);
  }

  void reserve(size_t all_values) {
    size_t axes = 1;
    for (int64_t i = 0; i < frame.args.size; ++i) axes += buffer(frame.args.args, i).rank;
    for (int64_t i = 0; i < frame.rets.size; ++i) axes += buffer(frame.rets.rets, i).rank;
    values.reserve(all_values);
    tensors.reserve(frame.args.size + frame.rets.size);
    strides.reserve(axes);
  }

  OpregValue* read_all(int64_t count) {
    OpregValue* first = values.data() + values.size();
    values.resize(values.size() + count);
    for (int64_t i = 0; i < count; ++i) read(first[i]);
    return first;
  }

  void read(OpregValue& value) {
    const int64_t tag = *word++, payload = *word++;
    value.tag = static_cast<int32_t>(tag);
    value.as.integer = payload;  // The bits of a float, a dtype or a device too.
    if (tag == kOperand || tag == kResult) {
      read_tensor(buffer(tag == kOperand ? frame.args.args : frame.rets.rets, payload), value);
    } else if (tag == kNumber) {
      read_number(buffer(frame.args.args, payload), value);
    } else if (tag == OPREG_COMPLEX) {
      value.as.parts = reinterpret_cast<const double*>(word++ - 1);
    } else if (tag == OPREG_STRING) {
      value.length = static_cast<uint32_t>(payload);
      value.as.string = reinterpret_cast<const char*>(word);
      word += payload / 8 + 1;
    } else if (tag == OPREG_LIST) {
      value.length = static_cast<uint32_t>(payload);
      value.as.items = read_all(payload);
    }
  }

  void read_tensor(const XLA_FFI_Buffer& from, OpregValue& value) {
    int64_t* steps = strides.data() + strides.size();
    strides.resize(strides.size() + from.rank);
    for (int64_t axis = from.rank - 1, step = 1; axis >= 0; step *= from.dims[axis--]) {
      steps[axis] = step;
    }
    OpregTensor tensor{from.data, device, static_cast<int32_t>(from.rank), {}, from.dims, steps, 0};
    std::memcpy(&tensor.dtype, word++, sizeof tensor.dtype);
    tensors.push_back(tensor);
    value.tag = OPREG_TENSOR;
    value.as.tensor = &tensors.back();
  }

  void read_number(const XLA_FFI_Buffer& from, OpregValue& value) {
    value.tag = static_cast<int32_t>(*word++);
    auto store = [&](auto zero) {
      const auto number = *static_cast<const decltype(zero)*>(from.data);
      if (value.tag == OPREG_FLOAT) {
        value.as.real = static_cast<double>(number);
      } else {
        value.as.integer = static_cast<int64_t>(number);
      }
    };
    if (from.dtype == XLA_FFI_DataType_PRED) store(false);
    if (from.dtype == XLA_FFI_DataType_S32) store(int32_t{});
    if (from.dtype == XLA_FFI_DataType_S64) store(int64_t{});
    if (from.dtype == XLA_FFI_DataType_F32) store(float{});
    if (from.dtype == XLA_FFI_DataType_F64) store(double{});
  }
};

struct Call : OpregCall {
  char message[2048];
};

int keep_message(OpregCall* call, int32_t, const char* message) {
  auto& kept = static_cast<Call*>(call)->message;
  std::strncpy(kept, message ? message : "", sizeof kept - 1);
  kept[sizeof kept - 1] = 0;
  return 1;
}

int refuse_allocation(OpregCall* call, const OpregTensor*, const int64_t*, int32_t) {
  return keep_message(call, 0, "under JAX, the data cannot decide a result's size");
}

// XLA's threads take subnormals for zero. A kernel gets the settings that it has elsewhere.
struct DefaultFloats {
  std::fenv_t xla;
  DefaultFloats() {
    std::fegetenv(&xla);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloats() { std::fesetenv(&xla); }
};

XLA_FFI_Error* find_stream(const XLA_FFI_CallFrame& frame, OpregCall& call) {
  XLA_FFI_Stream_Get_Args stream{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame.ctx, nullptr};
  XLA_FFI_DeviceOrdinal_Get_Args ordinal{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                         frame.ctx, 0};
  if (XLA_FFI_Error* failure = frame.api->XLA_FFI_Stream_Get(&stream)) return failure;
  if (XLA_FFI_Error* failure = frame.api->XLA_FFI_DeviceOrdinal_Get(&ordinal)) return failure;
  call.stream = stream.stream;
  call.device.index = ordinal.device_ordinal;
  return nullptr;
}

XLA_FFI_Error* run(XLA_FFI_CallFrame& frame, int32_t device_type) {
  const XLA_FFI_Api& api = *frame.api;
  const auto* plan = static_cast<int64_t*>(static_cast<XLA_FFI_Array*>(frame.attrs.attrs[0])->data);
  if (plan[kProcess] != opreg_xla_process) {
    return error(api, "this program calls a kernel of another process. Trace it again.");
  }
  if (plan[kDeviceType] != device_type) {
    return error(api, "this kernel is for JAX's default backend. Put the arrays there.");
  }
  if (plan[kKernel] == 0) return Rendezvous::instance().meet(frame, plan[kContext], plan[kCount]);
  const DefaultFloats floats;
  Call call;
  static_cast<OpregCall&>(call) = {sizeof(OpregCall), OPREG_ABI_MINOR, {device_type, 0},
                                   nullptr,           keep_message,    refuse_allocation};
  call.message[0] = 0;
  if (device_type != OPREG_DEVICE_CPU) {
    if (XLA_FFI_Error* failure = find_stream(frame, call)) return failure;
  }
  Reader reader{frame, plan + kFirstValue, call.device, {}, {}, {}};
  reader.reserve(plan[kAllValues]);
  const OpregValue* name = reader.read_all(plan[kCount] + 1);
  const auto kernel = reinterpret_cast<OpregKernel>(plan[kKernel]);
  const auto count = static_cast<int32_t>(plan[kCount]);
  if (plan[kWillMeet]) Rendezvous::instance().begin();
  const int status = kernel(reinterpret_cast<void*>(plan[kContext]), &call, name + 1, count);
  if (plan[kWillMeet]) Rendezvous::instance().end();
  if (status == 0) return nullptr;
  const std::string message = name->as.string + std::string(" failed: ") + call.message;
  if (plan[kWillMeet]) return Rendezvous::instance().note_failure(frame, message);
  return error(api, message.c_str());
}

XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame, int32_t device_type) {
  XLA_FFI_Extension_Base* extension = frame->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata =
        *reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                            XLA_FFI_API_MINOR};
    metadata.traits = 0;
    return nullptr;
  }
  try {
    return run(*frame, device_type);
  } catch (const std::exception& failure) {
    return error(*frame->api, failure.what());
  }
}

}  // namespace

extern "C" OPREG_EXPORT XLA_FFI_Error* opreg_xla_cpu(XLA_FFI_CallFrame* frame) {
  return handle(frame, OPREG_DEVICE_CPU);
}

extern "C" OPREG_EXPORT XLA_FFI_Error* opreg_xla_cuda(XLA_FFI_CallFrame* frame) {
  return handle(frame, OPREG_DEVICE_CUDA);
}
