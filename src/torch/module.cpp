// The pybind11 module: eager mode's lean way in. _C.pyi documents it.
#include <c10/core/InferenceMode.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "../cpu/line_product.h"
#include "batch_norm.h"
#include "context.h"
#include "convolution.h"
#include "declared.h"
#include "dense.h"
#include "gpus.h"
#include "int8.h"
#include "interop.h"
#include "norm_kernels.h"
#include "objects.h"
#include "outside_grid.h"
#include "pooling.h"
#include "record.h"
#include "rulebook.h"
#include "toolbox.h"
#include "voxelizer.h"
#include "watchers.h"

namespace spconv::pytorch {

namespace {
namespace py = pybind11;

using Axes = std::vector<int64_t>;
using Optional = const std::optional<at::Tensor>&;
using SitesPointer = std::shared_ptr<Sites>;
using RulebookPointer = std::shared_ptr<Rulebook>;

// For calls that may wait for the device or compute on the CPU.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

at::Tensor or_undefined(Optional tensor) { return tensor.value_or(at::Tensor()); }

struct Builder {
  int device;
  RulebookBuilder builder;
};

// Kept on the object, because the compiler's guards tell tensors apart by address.
py::object traceable_indices(const py::object& sites) {
  if (!py::hasattr(sites, "_indices")) {
    const c10::InferenceMode usable_in_any_mode(false);
    const auto& native = sites.cast<const Sites&>();
    sites.attr("_indices") = [&] {
      const py::gil_scoped_release release;
      return indices_of(native);
    }();
  }
  return sites.attr("_indices");
}

void define_rulebooks(py::module_& module) {
  module.attr("SUBMANIFOLD") = static_cast<int>(Kind::kSubmanifold);
  module.attr("REGULAR") = static_cast<int>(Kind::kRegular);
  module.attr("TRANSPOSED") = static_cast<int>(Kind::kTransposed);

  py::class_<Geometry>(module, "Geometry")
      .def(py::init([](int kind, Axes kernel, Axes stride, Axes padding, Axes dilation, Axes output_padding) {
        return Geometry{static_cast<Kind>(kind), std::move(kernel),   std::move(stride),
                        std::move(padding),      std::move(dilation), std::move(output_padding)};
      }))
      .def("output_shape", [](const Geometry& geometry, Axes shape) {
        return geometry.output_grid({1, std::move(shape)}).shape;
      });

  py::class_<Sites, SitesPointer>(module, "Sites", py::dynamic_attr())
      .def(py::init([](const at::Tensor& indices, Axes shape, int64_t batch_size) {
        const py::gil_scoped_release release;
        return make_sites(indices, std::move(shape), batch_size);
      }))
      .def_property_readonly("rows", &Sites::rows)
      .def_property_readonly("shape", [](const Sites& sites) { return sites.grid().shape; })
      .def_property_readonly("traceable_indices", &traceable_indices)
      .def("validate", &Sites::validate, WithoutGil())
      .def(
          "indices",
          [](const Sites& sites) {
            const c10::InferenceMode with_version_counter(false);
            return indices_of(sites);
          },
          WithoutGil());

  py::class_<Rulebook, RulebookPointer>(module, "Rulebook")
      .def(py::init([](const SitesPointer& sites, const Geometry& geometry) {
             SPCONV_RECORD("rulebook");
             const py::gil_scoped_release release;
             return Rulebook::build(TorchContext(torch_device(sites->device())), sites, geometry);
           }),
           py::arg("sites").none(false), py::arg("geometry"))
      .def_static("from_table", &rulebook_from_entries, WithoutGil())
      .def_property_readonly(
          "output_sites",
          [](const Rulebook& rulebook) { return std::const_pointer_cast<Sites>(rulebook.output_sites()); })
      .def_property_readonly("input_rows", &Rulebook::input_rows)
      .def_property_readonly("output_rows", &Rulebook::output_rows)
      .def(
          "table", [](const Rulebook& rulebook) { return entries_of(rulebook, false); }, WithoutGil())
      .def(
          "reverse_table", [](const Rulebook& rulebook) { return entries_of(rulebook, true); }, WithoutGil());

  py::class_<Builder>(module, "RulebookBuilder")
      .def(py::init([](const SitesPointer& sites, const Geometry& geometry) {
             SPCONV_RECORD("rulebook_ahead");
             const py::gil_scoped_release release;
             return Builder{sites->device(), {TorchContext(torch_device(sites->device())), sites, geometry}};
           }),
           py::arg("sites").none(false), py::arg("geometry"))
      .def(
          "finish",
          [](const Builder& self) {
            SPCONV_RECORD("rulebook");
            return self.builder.finish(TorchContext(torch_device(self.device)));
          },
          WithoutGil());
}

void define_capacities(py::module_& module) {
  py::register_local_exception<CapacityError>(module, "CapacityError", PyExc_ValueError);
  py::class_<Status>(module, "Status")
      .def(py::init())
      .def(
          "check", [](Status& status, at::Device device) { status.check(TorchContext(device)); }, WithoutGil())
      .def("rows", &Status::rows);
  module.def("sites_with_capacity", [](const at::Tensor& indices, Axes shape, int64_t batch_size,
                                       const at::Tensor& count, std::string name, Status& status) {
    return make_sites(indices, std::move(shape), batch_size, count, std::move(name), status);
  });
  module.def("rulebook_with_capacity",
             [](const SitesPointer& sites, const Geometry& geometry, int64_t rows, std::string name, Status& status) {
               const Capacity capacity{rows, std::move(name), &status};
               return Rulebook::build(TorchContext(torch_device(sites->device())), sites, geometry, &capacity);
             });
  module.def("load_voxels", &load_voxels);
  module.def("count_of", &count_of);
  module.def("set_sites_stream", [](uintptr_t stream) { set_sites_stream(reinterpret_cast<Stream>(stream)); });
}

void define_convolution(py::module_& module) {
  using py::literals::operator""_a;
  module.def(
      "conv_on",
      [](const at::Tensor& features, const at::Tensor& weight, Optional bias, RulebookPointer rulebook, bool inverse,
         bool gather_scatter, bool allow_tf32, bool weight_is_transposed, int groups) {
        return conv({std::move(rulebook), inverse, gather_scatter, allow_tf32, weight_is_transposed, groups}, features,
                    weight, or_undefined(bias));
      },
      "features"_a, "weight"_a, "bias"_a, "rulebook"_a, "inverse"_a, "gather_scatter"_a, "allow_tf32"_a,
      "weight_is_transposed"_a, "groups"_a = 1, WithoutGil());
  module.def("set_device_to_itself", &set_device_to_itself);
  module.def(
      "batch_norm",
      [](const at::Tensor& features, Optional scale, Optional shift, Optional mean, Optional variance, Optional tracked,
         bool use_batch_statistics, double momentum, double epsilon, bool relu) {
        return batch_norm(features,
                          {or_undefined(scale), or_undefined(shift), or_undefined(mean), or_undefined(variance),
                           or_undefined(tracked), use_batch_statistics, momentum, epsilon, relu});
      },
      WithoutGil());

  module.def(
      "chosen_kernel",
      [](const at::Tensor& features, const at::Tensor& weight, RulebookPointer rulebook, bool inverse,
         bool gather_scatter, bool allow_tf32, int groups) {
        return name_of(
            chosen_kernel({std::move(rulebook), inverse, gather_scatter, allow_tf32, false, groups}, features, weight));
      },
      py::arg("features"), py::arg("weight"), py::arg("rulebook").none(false), py::arg("inverse"),
      py::arg("gather_scatter"), py::arg("allow_tf32") = false, py::arg("groups") = 1);
  module.def("override_choice", [](const std::string& kernel, const std::string& row_order) {
    const std::map<std::string, Kernel> kernels = {{"auto", Kernel::kAuto},
                                                   {"narrow", Kernel::kNarrow},
                                                   {"mma", Kernel::kMma},
                                                   {"wgmma", Kernel::kWgmma},
                                                   {"depthwise", Kernel::kDepthwise}};
    const std::map<std::string, RowOrder> orders = {
        {"auto", RowOrder::kAuto}, {"natural", RowOrder::kNatural}, {"sorted", RowOrder::kSorted}};
    override_choice(kernels.at(kernel), orders.at(row_order));
  });
  module.def("override_tiling", [](int rows, int columns, int splits, int multiprocessors) {
    override_tiling({rows, columns, splits, multiprocessors});
  });
}

void define_pooling_and_dense(py::module_& module) {
  module.def("max_pool", &max_pool, py::arg("features"), py::arg("rulebook").none(false), py::arg("floor_at_zero"),
             WithoutGil());
  module.def("avg_pool", &avg_pool, py::arg("features"), py::arg("rulebook").none(false), WithoutGil());
  module.def("sum_pool", &sum_pool, py::arg("features"), py::arg("rulebook").none(false), WithoutGil());
  module.def("dense", &dense, py::arg("features"), py::arg("sites").none(false), py::arg("channels_first"),
             WithoutGil());
}

void define_voxelizer(py::module_& module) {
  using Floats = const std::vector<float>&;
  static constexpr auto grid_of = [](Floats size, Floats range) {
    const auto middle = range.begin() + static_cast<ptrdiff_t>(range.size() / 2);
    return VoxelGrid{size, {range.begin(), middle}, {middle, range.end()}};
  };
  module.def("voxel_grid_shape", [](Floats size, Floats range) { return grid_of(size, range).shape(); });
  module.def("join_rows", &join_rows, WithoutGil());
  module.def(
      "voxelize",
      [](const at::Tensor& points, Floats size, Floats range, int64_t max_voxels, int max_points, bool pad_with_mean,
         bool with_ids) {
        return voxelize(points, grid_of(size, range), max_voxels, max_points, pad_with_mean, with_ids);
      },
      WithoutGil());
  module.def(
      "voxel_means",
      [](const at::Tensor& points, const at::Tensor& ends, Floats size, Floats range, int64_t capacity, int max_points,
         const at::Tensor& like, int max_voxels) {
        return voxel_means(points, ends, grid_of(size, range), capacity, max_points, like, max_voxels);
      },
      WithoutGil());
}

// The variable by which PyTorch's own CPU kernels are held to an older instruction set.
void follow_cpu_capability() {
  const char* const value = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string_view capability = value == nullptr ? "" : value;
  if (capability == "avx2") cpu::limit_vectors(32);
  if (capability == "default") cpu::limit_vectors(16);
}

// PyTorch's errors keep their Python types: ValueError, TypeError, OutOfMemoryError.
void translate_error(std::exception_ptr error) {
  try {
    std::rethrow_exception(std::move(error));
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(std::current_exception());
  } catch (python_error& raised) {  // in a saved-tensor hook, as when checkpointing stops a recomputation early
    raised.restore();
  }
}
}  // namespace

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator(translate_error);
#ifdef SPCONV_CUDA
  module.attr("has_cuda") = true;
#else
  module.attr("has_cuda") = false;
#endif
  follow_cpu_capability();
  ask_python_about_rows_outside();
  define_rulebooks(module);
  define_onto_and_interop(module);
  define_capacities(module);
  define_convolution(module);
  define_int8(module);
  define_pooling_and_dense(module);
  define_voxelizer(module);
  define_declared(module.ptr());
  if (!define_objects(module.ptr())) throw py::error_already_set();
  define_watchers(module.ptr());
  define_toolbox(module);
  define_gpus(module);
}

}  // namespace spconv::pytorch
