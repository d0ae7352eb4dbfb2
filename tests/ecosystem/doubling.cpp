// A kernel that writes through a raw pointer, as a function of a module and as two operators.
#include <ATen/core/Tensor.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

static void double_values(const at::Tensor& tensor) {
  float* values = tensor.data_ptr<float>();
  for (int64_t at = 0; at < tensor.numel(); ++at) values[at] *= 2;
}

PYBIND11_MODULE(doubling, module) { module.def("double_values", &double_values); }

TORCH_LIBRARY(doubling, library) {
  library.def("declared(Tensor(a!) tensor) -> ()", &double_values);
  library.def("undeclared(Tensor tensor) -> ()", &double_values);
}
