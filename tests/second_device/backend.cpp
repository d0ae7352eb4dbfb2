// A torch backend in host memory. Autograd treats it as it treats a GPU: backward runs on the engine's own threads.
// Every operator runs the CPU's kernel on the very same bytes, so views and undeclared writes behave as on the CPU.

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#if TORCH_MAJOR >= 2
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#define BACKEND PrivateUse1
#define ALLOCATE(size) allocate(size) override
#else
#define BACKEND ORT  // torch 1 has no device type for private use, and ships no kernel for this one
#define ALLOCATE(size) allocate(size) const override
#endif

namespace {

using at::IntArrayRef;
using at::Tensor;
using c10::Device;
using c10::IValue;
using c10::Storage;
using c10::Stream;

constexpr c10::DeviceType kType = c10::DeviceType::BACKEND;
constexpr c10::DeviceIndex kDevices = 2;

thread_local c10::DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[kDevices] = {};
std::atomic<int64_t> streams_made{0};
std::atomic<int64_t> stream_waits{0};
std::string allocation_error;

Device resolved(Device device) {
  TORCH_CHECK(device.index() < kDevices, "there is no device ", device);
  return device.has_index() ? device : Device(kType, current_device);
}

// Kernels finish before they return, so a stream is only a number and a wait is only counted.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kType, current_device); }
  void setDevice(Device device) const override { current_device = resolved(device).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, resolved(device)); }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::UNSAFE, resolved(device), current_streams[resolved(device).index()]);
  }
  Stream exchangeStream(Stream stream) const noexcept override {
    Stream previous = getStream(stream.device());
    current_streams[previous.device_index()] = stream.id();
    return previous;
  }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { ++stream_waits; }

  // An event is the id of its stream, plus one because null means "never recorded".
  static void* event_on(const Stream& stream) { return reinterpret_cast<void*>(stream.id() + 1); }
  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    *event = event_on(stream);
  }
  void block(void* event, const Stream& stream) const override { stream_waits += event && event != event_on(stream); }
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, c10::DeviceIndex) const noexcept override {}

#if TORCH_MAJOR >= 2
  Stream getNewStream(Device device, int) const override {
    return Stream(Stream::UNSAFE, resolved(device), ++streams_made);
  }
  void synchronizeEvent(void*) const override { ++stream_waits; }
  void synchronizeDevice(c10::DeviceIndex) const override { ++stream_waits; }
#endif
};

struct HostBytes : c10::Allocator {
#if TORCH_MAJOR >= 2
  void copy_data(void* target, const void* source, size_t size) const override { std::memcpy(target, source, size); }
#endif
};

// It is never destroyed, since tensors may be freed while the process exits.
struct Memory {
  std::mutex lock;
  std::map<void*, int64_t> sizes;
  int64_t in_use = 0, peak = 0, cap = INT64_MAX;
}& memory = *new Memory;

struct DeviceAllocator final : HostBytes {
  c10::DataPtr ALLOCATE(size_t size) {
    TORCH_CHECK(size == 0 || allocation_error.empty(), allocation_error);
    std::lock_guard<std::mutex> held(memory.lock);
    TORCH_CHECK(memory.in_use + static_cast<int64_t>(size) <= memory.cap, "CUDA out of memory. Tried to allocate ", size);
    void* block = c10::alloc_cpu(size);
    memory.in_use += memory.sizes[block] = size;
    memory.peak = std::max(memory.peak, memory.in_use);
    return c10::DataPtr(block, block, release, Device(kType, current_device));
  }
  static void release(void* block) {
    std::lock_guard<std::mutex> held(memory.lock);
    memory.in_use -= memory.sizes[block];
    memory.sizes.erase(block);
    c10::free_cpu(block);
  }
} allocator;

void* address(const Storage& storage) { return storage.data_ptr().get(); }

// Gives `storage` new memory of `size` bytes, which starts with what `source` holds.
void reallocate(const Storage& storage, size_t size, const Storage& source) {
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr bytes = allocator.allocate(size);
  if (size_t kept = std::min(size, source.nbytes())) std::memcpy(bytes.get(), address(source), kept);
  storage.unsafeGetStorageImpl()->set_data_ptr_noswap(std::move(bytes));
  storage.unsafeGetStorageImpl()->set_nbytes(size);
}

void copy_geometry(const Tensor& source, const Tensor& target) {
  target.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides());
  target.unsafeGetTensorImpl()->set_storage_offset(source.storage_offset());
}

Tensor tensor_like(const Tensor& model, Storage storage, c10::DispatchKey key) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
  copy_geometry(model, tensor);
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

// Applies `change` to each tensor in an argument or result, which may be a list.
template <class Change>
IValue map_tensors(const IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList items = value.toList().copy();
  for (size_t i = 0; i < items.size(); ++i) items.set(i, map_tensors(items.get(i), change));
  return items;
}

// Lends the arguments of one call to the CPU, and takes back whatever its kernel did to them.
class Loan {
 public:
  bool met_cpu_data = false;

  IValue lend(const IValue& value) {
    if (value.isDevice() && value.toDevice().type() == kType) {
      device_ = resolved(value.toDevice());
      return Device(c10::kCPU);
    }
    if (value.isStorage()) return lend_storage(value.toStorage());
    return map_tensors(value, [this](const Tensor& tensor) { return lend_tensor(tensor); });
  }

  // A kernel may have resized an argument, or pointed it at another storage.
  void settle() {
    for (auto& pair : storages_) {
      if (address(pair.host) != address(pair.ours)) reallocate(pair.ours, pair.host.nbytes(), pair.host);
    }
    for (auto& pair : tensors_) {
      Storage storage = take_storage(pair.host.storage());
      if (!storage.is_alias_of(pair.ours.storage())) pair.ours.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      if (pair.ours.sizes() != pair.host.sizes() || pair.ours.strides() != pair.host.strides() ||
          pair.ours.storage_offset() != pair.host.storage_offset()) {
        copy_geometry(pair.host, pair.ours);
      }
    }
  }

  IValue take(const IValue& result) {
    return map_tensors(result, [this](const Tensor& tensor) { return take_tensor(tensor); });
  }

 private:
  template <class T>
  struct Pair {
    T ours, host;
  };

  Storage lend_storage(const Storage& storage) {
    TORCH_CHECK(storage.device_type() == kType, "expected a storage on ", kType, ", not on ", storage.device());
    for (auto& pair : storages_) {
      if (pair.ours.is_alias_of(storage)) return pair.host;
    }
    c10::DataPtr borrowed(address(storage), Device(c10::kCPU));
    Storage host(Storage::use_byte_size_t(), storage.nbytes(), std::move(borrowed), c10::GetCPUAllocator(), true);
    storages_.push_back({storage, host});
    return host;
  }

  Tensor lend_tensor(const Tensor& tensor) {
    if (tensor.device().type() != kType) {
      // A GPU's kernels too accept scalars and indices from the CPU.
      met_cpu_data |= tensor.dim() > 0 && tensor.is_floating_point();
      cpu_tensors_.push_back(tensor);
      return tensor;
    }
    for (auto& pair : tensors_) {
      if (pair.ours.is_same(tensor)) return pair.host;
    }
    if (tensors_.empty()) device_ = tensor.device();
    tensors_.push_back({tensor, tensor_like(tensor, lend_storage(tensor.storage()), c10::DispatchKey::CPU)});
    return tensors_.back().host;
  }

  Storage take_storage(const Storage& host) {
    for (auto& pair : storages_) {
      if (pair.host.is_alias_of(host)) return pair.ours;
    }
    Storage storage(Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, device_), &allocator, true);
    reallocate(storage, host.nbytes(), host);
    storages_.push_back({storage, host});
    return storage;
  }

  Tensor take_tensor(const Tensor& host) {
    for (auto& pair : tensors_) {
      if (pair.host.is_same(host)) return pair.ours;
    }
    for (auto& tensor : cpu_tensors_) {
      if (tensor.is_same(host)) return tensor;
    }
    bool inference = c10::InferenceMode::is_enabled();
    for (auto& pair : tensors_) {
      if (pair.host.is_alias_of(host)) inference = pair.ours.is_inference();  // a view is of its base's kind
    }
    c10::InferenceMode mode(inference);
    return tensor_like(host, take_storage(host.storage()), c10::DispatchKey::BACKEND);
  }

  Device device_{kType, current_device};
  std::vector<Pair<Storage>> storages_;
  std::vector<Pair<Tensor>> tensors_;
  std::vector<Tensor> cpu_tensors_;
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Loan loan;
  const size_t first = stack->size() - op.schema().arguments().size();
  for (size_t i = first; i < stack->size(); ++i) (*stack)[i] = loan.lend((*stack)[i]);
  TORCH_CHECK(!loan.met_cpu_data || op.schema().name() == "aten::copy_",
              "Expected all tensors to be on the same device, but ", op.schema().name(), " got one on the CPU");
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  loan.settle();
  for (size_t i = first; i < stack->size(); ++i) (*stack)[i] = loan.take((*stack)[i]);
}

void convolve(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  run_on_cpu(c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution", ""), stack);
}

Tensor cropped_like(Tensor tensor, const Tensor& model) {
  for (int64_t dim = 2; dim < model.dim(); ++dim) tensor = tensor.narrow(dim, 0, model.size(dim));
  return tensor.contiguous();
}

// Made of forward convolutions, since torch 1.10 has no general backward to call.
std::tuple<Tensor, Tensor, Tensor> convolve_backward(const Tensor& grad, const Tensor& input, const Tensor& weight,
                                                     IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation,
                                                     bool transposed, IntArrayRef, int64_t groups,
                                                     std::array<bool, 3> wanted) {
  const std::vector<int64_t> zeros(stride.size(), 0);
  Tensor of_input, of_weight, of_bias;
  if (wanted[0]) {
    std::vector<int64_t> rest = zeros;  // rows at the far edge that a stride steps over
    for (size_t i = 0; i < rest.size() && !transposed; ++i) rest[i] = stride[i] - 1;
    of_input = at::convolution(grad, weight, {}, stride, padding, dilation, !transposed, rest, groups);
    of_input = cropped_like(of_input, input);
  }
  if (wanted[1]) {
    auto images = (transposed ? grad : input).transpose(0, 1).chunk(groups);
    auto filters = (transposed ? input : grad).transpose(0, 1).chunk(groups);
    std::vector<Tensor> parts;
    for (int64_t group = 0; group < groups; ++group) {
      parts.push_back(at::convolution(images[group], filters[group], {}, dilation, padding, stride, false, zeros, 1));
    }
    of_weight = cropped_like(at::cat(parts, 1).transpose(0, 1), weight);
  }
  if (wanted[2]) of_bias = grad.transpose(0, 1).flatten(1).sum(1);
  return std::make_tuple(of_input, of_weight, of_bias);
}

void record_stream(Tensor&, Stream) {}

#if TORCH_MAJOR >= 2
struct PinnedAllocator final : HostBytes {
  static inline std::mutex lock;
  static inline std::set<const void*> blocks;

  c10::DataPtr ALLOCATE(size_t size) {
    std::lock_guard<std::mutex> held(lock);
    void* block = c10::alloc_cpu(size);
    if (block) blocks.insert(block);
    return c10::DataPtr(block, block, release, Device(c10::kCPU));
  }
  static void release(void* block) {
    std::lock_guard<std::mutex> held(lock);
    blocks.erase(block);
    c10::free_cpu(block);
  }
} pinned_allocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  void resizePrivateUse1Bytes(const Storage& storage, size_t size) const override {
    reallocate(storage, size, storage);
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard<std::mutex> held(PinnedAllocator::lock);
    return PinnedAllocator::blocks.count(data);
  }
};
#endif

// Each macro below pastes its argument, which must have been expanded by then.
#define REGISTER_GUARD(backend) C10_REGISTER_GUARD_IMPL(backend, Guard)
#define KERNELS(space, backend, library) TORCH_LIBRARY_IMPL(space, backend, library)

REGISTER_GUARD(BACKEND);

KERNELS(_, BACKEND, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>()); }

KERNELS(aten, BACKEND, library) {
  c10::SetAllocator(kType, &allocator);
#if TORCH_MAJOR >= 2
  at::RegisterPrivateUse1HooksInterface(new Hooks);
#endif
  // Torch has kernels of its own for these, which would come before the fallback.
  library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  library.impl("convolution_overrideable", torch::CppFunction::makeFromBoxedFunction<&convolve>());
  library.impl("convolution_backward_overrideable", convolve_backward);
  library.impl("record_stream", record_stream);
}

#if TORCH_MAJOR >= 2
KERNELS(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

KERNELS(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(matmul, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(mm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(bmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(conv2d, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(softplus, fp32)
  KERNEL_PRIVATEUSEONE(mse_loss, fp32)
}
#endif

}  // namespace

// Called through ctypes.
extern "C" {

void fail_allocations(const char* message) { allocation_error = message; }
int64_t count_stream_waits() { return stream_waits; }
int64_t bytes_in_use() { return memory.in_use; }
int64_t take_peak() { return std::exchange(memory.peak, memory.in_use); }
void cap_memory(int64_t bytes) { memory.cap = bytes; }

#if TORCH_MAJOR < 2
using c10::StorageImpl;

// These two return a reference, which the caller gives back to storage_release.
StorageImpl* storage_of(c10::TensorImpl* tensor) { return Storage(tensor->storage()).unsafeReleaseStorageImpl(); }
StorageImpl* storage_from_weak(StorageImpl* weak) { return c10::raw::weak_intrusive_ptr::lock(weak); }
void storage_release(StorageImpl* storage) { c10::raw::intrusive_ptr::decref(storage); }

StorageImpl* storage_weak(StorageImpl* storage) { return c10::raw::intrusive_ptr::make_weak(storage); }
size_t storage_bytes(StorageImpl* storage) { return storage->nbytes(); }
void* storage_data(StorageImpl* storage) { return storage->data(); }
int64_t storage_device(StorageImpl* storage) { return storage->device().index(); }

static Storage shared(StorageImpl* storage) {
  c10::raw::intrusive_ptr::incref(storage);
  return Storage(c10::intrusive_ptr<StorageImpl>::reclaim(storage));
}
void storage_resize(StorageImpl* storage, size_t size) { reallocate(shared(storage), size, shared(storage)); }
void storage_fill_tensor(StorageImpl* storage, c10::TensorImpl* tensor) {
  tensor->set_storage_keep_dtype(shared(storage));
  tensor->set_sizes_contiguous({static_cast<int64_t>(storage->nbytes() / tensor->itemsize())});
}
#endif
}
