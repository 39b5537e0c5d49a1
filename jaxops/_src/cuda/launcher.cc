// The handler that launches any compiled kernel on a call's buffers: arguments, then results.
// It is part of the C++ library, needs no CUDA to build, and finds the driver at run time.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;

constexpr int kNoDriver = -1, kOutOfMemory = 2;
constexpr int kSharedMemoryAttribute = 8;  // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES

// The attributes of a call, as `launch` in kernel.py gives them.
struct Launch {
  std::string_view name;
  ffi::Span<const uint8_t> image;
  int64_t key;  // a digest of the image and of `shared_bytes`
  int64_t blocks_x, blocks_y, blocks_z, threads, shared_bytes;
  int64_t words_to_fill;  // of the first result, with ones, before the launch
  bool together;
};

// NVIDIA's driver, or the emulator's stand-in for it. Each function returns 0 for success.
class Driver {
 public:
  explicit Driver(const char* path) : library_(dlopen(path, RTLD_NOW)) {}

  int version() const {
    int version = 0;
    if (const auto get = symbol<Entry<int*>>("cuDriverGetVersion")) get(&version);
    return version;
  }

  // Loads the kernel once for each context, and there is a context for each device.
  int load(const Launch& launch, void** function) {
    void *context = nullptr, *module = nullptr;
    if (!current_context_) return kNoDriver;
    if (int code = current_context_(&context)) return code;
    const std::lock_guard<std::mutex> lock(mutex_);
    void*& known = functions_[{context, launch.key}];
    if ((*function = known)) return 0;
    // The copy is aligned, which an attribute need not be.
    const std::vector<uint8_t> image(launch.image.begin(), launch.image.end());
    if (int code = load_module_(&module, image.data())) return code;
    if (int code = find_function_(function, module, std::string(launch.name).c_str())) return code;
    if (int code = set_attribute_(*function, kSharedMemoryAttribute, launch.shared_bytes))
      return code;
    known = *function;
    return 0;
  }

  ffi::Error run(const Launch& launch, void* stream, std::vector<void*>& buffers,
                 size_t first_result) {
    void* function;
    if (int code = load(launch, &function)) return failure(launch, "load", code);
    if (launch.words_to_fill) {
      const int code = fill_(buffers[first_result], ~0u, launch.words_to_fill, stream);
      if (code) return failure(launch, "launch", code);
    }
    // The pointers lie side by side, so a kernel may take them singly or as one struct.
    std::vector<void*> parameters;
    for (void*& buffer : buffers) parameters.push_back(&buffer);
    const auto start = [&](auto how, auto... extra) {
      return how(function, launch.blocks_x, launch.blocks_y, launch.blocks_z, launch.threads, 1, 1,
                 launch.shared_bytes, stream, parameters.data(), extra...);
    };
    // A cooperative launch fails, rather than hangs, when its blocks cannot all run at once.
    const int code = launch.together ? start(launch_together_) : start(launch_, nullptr);
    return code ? failure(launch, "launch", code) : ffi::Error::Success();
  }

 private:
  template <class... Arguments>
  using Entry = int (*)(Arguments...);
  template <class... Extra>
  using Start = Entry<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                      void*, void**, Extra...>;

  template <class Pointer>
  Pointer symbol(const char* name) const {
    return library_ ? reinterpret_cast<Pointer>(dlsym(library_, name)) : nullptr;
  }

  ffi::Error failure(const Launch& launch, const char* step, int code) const {
    const char* text = nullptr;
    if (code != kNoDriver) describe_(code, &text);
    return ffi::Error(
        code == kOutOfMemory ? ffi::ErrorCode::kResourceExhausted : ffi::ErrorCode::kInternal,
        "the CUDA kernel " + std::string(launch.name) + " failed to " + step + " (" +
            (text ? text : "no CUDA driver answered") +
            "). Set JAXOPS_DISABLE=cuda to run without jaxops' kernels");
  }

  void* const library_;
  const Entry<int, const char**> describe_ = symbol<decltype(describe_)>("cuGetErrorString");
  const Entry<void**> current_context_ = symbol<decltype(current_context_)>("cuCtxGetCurrent");
  const Entry<void**, const void*> load_module_ =
      symbol<decltype(load_module_)>("cuModuleLoadData");
  const Entry<void**, void*, const char*> find_function_ =
      symbol<decltype(find_function_)>("cuModuleGetFunction");
  const Entry<void*, int, int> set_attribute_ =
      symbol<decltype(set_attribute_)>("cuFuncSetAttribute");
  const Entry<void*, unsigned, size_t, void*> fill_ = symbol<decltype(fill_)>("cuMemsetD32Async");
  const Start<void**> launch_ = symbol<decltype(launch_)>("cuLaunchKernel");
  const Start<> launch_together_ = symbol<decltype(launch_together_)>("cuLaunchCooperativeKernel");
  std::mutex mutex_;
  std::map<std::pair<void*, int64_t>, void*> functions_;
};

// Never destroyed, since XLA's threads may still launch while the process exits.
Driver& real_driver() {
  static Driver* const driver = new Driver("libcuda.so.1");
  return *driver;
}
Driver* emulated_driver = nullptr;

std::vector<void*> buffers_of(ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  std::vector<void*> buffers;
  for (size_t i = 0; i < arguments.size(); ++i) {
    buffers.push_back(arguments.get<ffi::AnyBuffer>(i)->untyped_data());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    buffers.push_back((*results.get<ffi::AnyBuffer>(i))->untyped_data());
  }
  return buffers;
}

// XLA runs this stage before it records a CUDA graph. The launch will report any failure.
ffi::Error preload(Launch launch, ffi::RemainingArgs, ffi::RemainingRets) {
  void* function;
  real_driver().load(launch, &function);
  return ffi::Error::Success();
}

ffi::Error on_gpu(void* stream, Launch launch, ffi::RemainingArgs arguments,
                  ffi::RemainingRets results) {
  std::vector<void*> buffers = buffers_of(arguments, results);
  return real_driver().run(launch, stream, buffers, arguments.size());
}

ffi::Error on_cpu(Launch launch, ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  std::vector<void*> buffers = buffers_of(arguments, results);
  // A result that is not also an argument starts as NaN, so that a missed write shows. One that
  // the launch must fill starts as something else, so that a missed fill shows too.
  const auto first_result = buffers.begin() + arguments.size();
  for (size_t i = 0; i < results.size(); ++i) {
    const size_t bytes = (*results.get<ffi::AnyBuffer>(i))->size_bytes();
    if (bytes && std::find(buffers.begin(), first_result, first_result[i]) == first_result) {
      std::memset(first_result[i], i == 0 && launch.words_to_fill ? 0x77 : 0xff, bytes);
    }
  }
  return emulated_driver->run(launch, nullptr, buffers, arguments.size());
}

}  // namespace

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    Launch, ffi::StructMember<std::string_view>("name"),
    ffi::StructMember<ffi::Span<const uint8_t>>("image"), ffi::StructMember<int64_t>("key"),
    ffi::StructMember<int64_t>("blocks_x"), ffi::StructMember<int64_t>("blocks_y"),
    ffi::StructMember<int64_t>("blocks_z"), ffi::StructMember<int64_t>("threads"),
    ffi::StructMember<int64_t>("shared_bytes"), ffi::StructMember<int64_t>("words_to_fill"),
    ffi::StructMember<bool>("together"));

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxops_cuda_preload, preload,
    ffi::Ffi::BindInitialize().Attrs<Launch>().RemainingArgs().RemainingRets(),
    {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_cuda, on_gpu,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .Attrs<Launch>()
                                  .RemainingArgs()
                                  .RemainingRets(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_cuda_emulated, on_cpu,
                              ffi::Ffi::Bind().Attrs<Launch>().RemainingArgs().RemainingRets());

// 12080 for CUDA 12.8, or 0 where there is no driver.
extern "C" int jaxops_cuda_driver_version() { return real_driver().version(); }
extern "C" void jaxops_cuda_emulate_with(const char* driver) {
  emulated_driver = new Driver(driver);
}

#pragma GCC visibility pop
