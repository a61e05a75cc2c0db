// Where the shards of a split call meet, so that all fail if one has. _native.py puts this text
// before that of handler.cpp.
//
// A device that fails alone never comes to the next collective. The others wait for it there, until
// XLA ends the process. So a shard's kernel only notes its failure, and a second call reports it on
// every device. That call waits through a future, as XLA may need the thread for another shard.

#include <xla/ffi/api/c_api.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <ctime>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>

extern "C" {
// Whether one of XLA's threads is in a Python callback, where it may sleep. _native.py sets it.
__attribute__((visibility("default"))) bool (*opreg_xla_in_callback)() = nullptr;
}

namespace {

// The shards wait this long while nothing is at work, which is to use less CPU time than kIdle.
constexpr std::chrono::seconds kPatience{1};
constexpr std::clock_t kIdle = CLOCKS_PER_SEC / 50;
// How many times they wait again for work that is no kernel's. XLA ends the process if a device is
// 40 seconds late for a collective, whether or not one has failed.
constexpr int kRounds = 40;
// Before it fails, each device joins the collectives that do not depend on this call.
constexpr std::chrono::milliseconds kGrace{250};
constexpr size_t kKeptFailures = 64;

XLA_FFI_Error* error(const XLA_FFI_Api& api, const char* message) {
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message,
                                 XLA_FFI_Error_Code_INVALID_ARGUMENT};
  return api.XLA_FFI_Error_Create(&args);
}

class Rendezvous {
 public:
  // Never destroyed, as a thread may still wait when the process exits.
  static Rendezvous& instance() {
    static auto* only = new Rendezvous;
    return *only;
  }

  // Around a shard's kernel.
  void begin() { ++begun_; }
  void end() { ++ended_; }

  XLA_FFI_Error* note_failure(const XLA_FFI_CallFrame& frame, const std::string& message) {
    XLA_FFI_RunId_Get_Args run{XLA_FFI_RunId_Get_Args_STRUCT_SIZE, nullptr, frame.ctx, 0};
    if (XLA_FFI_Error* failure = frame.api->XLA_FFI_RunId_Get(&run)) return failure;
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!failure_of(run.run_id).empty()) return nullptr;
    if (failures_.size() >= kKeptFailures) failures_.pop_front();
    failures_.emplace_back(run.run_id, message);
    return nullptr;
  }

  XLA_FFI_Error* meet(XLA_FFI_CallFrame& frame, int64_t site, size_t devices) {
    const XLA_FFI_Api* api = frame.api;
    XLA_FFI_RunId_Get_Args run{XLA_FFI_RunId_Get_Args_STRUCT_SIZE, nullptr, frame.ctx, 0};
    XLA_FFI_DeviceOrdinal_Get_Args device{XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr,
                                          frame.ctx, 0};
    if (XLA_FFI_Error* failure = api->XLA_FFI_RunId_Get(&run)) return failure;
    if (XLA_FFI_Error* failure = api->XLA_FFI_DeviceOrdinal_Get(&device)) return failure;
    std::unique_lock<std::mutex> lock(mutex_);
    const std::shared_ptr<Meeting> meeting = join(run.run_id, site, device.device_ordinal, devices);
    if (meeting->is_over && meeting->failure.empty()) return nullptr;
    lock.unlock();

    XLA_FFI_Future_Create_Args made{XLA_FFI_Future_Create_Args_STRUCT_SIZE, nullptr, nullptr};
    if (XLA_FFI_Error* failure = api->XLA_FFI_Future_Create(&made)) return failure;
    std::thread(&Rendezvous::finish, this, api, made.future, meeting).detach();
    frame.future = made.future;
    return nullptr;
  }

 private:
  struct Meeting {
    int64_t run, site;
    std::set<int32_t> arrived;
    bool is_over;
    std::string failure;
  };

  std::shared_ptr<Meeting> join(int64_t run, int64_t site, int32_t device, size_t devices) {
    auto at = std::find_if(open_.begin(), open_.end(), [&](const auto& each) {
      return each->run == run && each->site == site && !each->arrived.count(device);
    });
    if (at == open_.end()) {
      at = open_.insert(at, std::make_shared<Meeting>(Meeting{run, site, {}, false, {}}));
    }
    std::shared_ptr<Meeting> meeting = *at;
    meeting->arrived.insert(device);
    if (abandoned_run_ == run) abandoned_sites_.insert(site);
    if (meeting->arrived.size() == devices || abandoned_sites_.count(site)) close(meeting);
    return meeting;
  }

  void close(const std::shared_ptr<Meeting>& meeting) {
    meeting->is_over = true;
    meeting->failure = failure_of(meeting->run);
    open_.remove(meeting);
    changed_.notify_all();
  }

  // A device may never come: it has failed elsewhere, or XLA has no thread for it until another
  // device ends. No collective could complete then, so this program's shards need not meet again.
  // A device that is only late is told from those by the work that goes on in the process.
  void wait(std::unique_lock<std::mutex>& lock, const std::shared_ptr<Meeting>& meeting) {
    int rounds = 0;
    bool was_in_callback = true;  // It may have returned just before we ask, so ask twice.
    for (uint64_t ended = ended_; !meeting->is_over; ended = ended_) {
      const std::clock_t start = std::clock();
      if (changed_.wait_for(lock, kPatience, [&] { return meeting->is_over; })) return;
      if (begun_ != ended) continue;  // A kernel has been at work meanwhile.
      const bool has_computed = std::clock() - start > kIdle;
      lock.unlock();  // A thread that holds the GIL may need it.
      const bool may_have_slept = std::exchange(was_in_callback, opreg_xla_in_callback());
      lock.lock();
      if (meeting->is_over) return;
      if ((has_computed || may_have_slept || was_in_callback) && ++rounds < kRounds) continue;
      abandoned_run_ = meeting->run;
      abandoned_sites_.insert(meeting->site);
      close(meeting);
    }
  }

  std::string failure_of(int64_t run) const {
    for (const auto& [failed, message] : failures_) {
      if (failed == run) return message;
    }
    return "";
  }

  void finish(const XLA_FFI_Api* api, XLA_FFI_Future* future, std::shared_ptr<Meeting> meeting) {
    std::unique_lock<std::mutex> lock(mutex_);
    wait(lock, meeting);
    const std::string& failure = meeting->failure;
    lock.unlock();
    if (failure.empty()) {
      XLA_FFI_Future_SetAvailable_Args args{XLA_FFI_Future_SetAvailable_Args_STRUCT_SIZE, nullptr,
                                            future};
      api->XLA_FFI_Future_SetAvailable(&args);
      return;
    }
    std::this_thread::sleep_for(kGrace);
    XLA_FFI_Future_SetError_Args args{XLA_FFI_Future_SetError_Args_STRUCT_SIZE, nullptr, future,
                                      error(*api, failure.c_str())};
    api->XLA_FFI_Future_SetError(&args);
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<std::shared_ptr<Meeting>> open_;             // Oldest first.
  std::list<std::pair<int64_t, std::string>> failures_;  // With the id of the run.
  std::atomic<uint64_t> begun_{0}, ended_{0};
  std::optional<int64_t> abandoned_run_;
  std::set<int64_t> abandoned_sites_;
};

}  // namespace
