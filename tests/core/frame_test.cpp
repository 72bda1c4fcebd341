#include "spconv/frame.h"

#include "reference.h"
#include "spconv/convolution.h"
#include "spconv/voxelizer.h"

namespace spconv::test {

class Frames : public WithLayers {
 protected:
  static constexpr int64_t kRows = 700;

  // One convolution, from coordinates to features, on arrays with room for kRows.
  struct Job {
    Grid grid;
    Geometry geometry;
    Convolution conv;
    int64_t output_capacity;
    Buffer<int64_t> indices;
    Buffer<int32_t> count;
    const int64_t* address;
    const int32_t* count_address;
    Values x, weight, residual;
    Array x_array, weight_array, residual_array, y;
    Epilogue epilogue;
    Status status;
    Buffer<char> workspace;
    size_t bytes;
    std::unique_ptr<Frame> frame;

    void operator()(const Context& context) {
      const auto sites = std::make_shared<Sites>(context, address, IndexType::kInt64, count_address, grid,
                                                 Capacity{kRows, "input", &status});
      const Capacity capacity{output_capacity, "layer", &status};
      const auto rulebook = Rulebook::build(context, sites, geometry, &capacity);
      conv.rulebook = rulebook.get();
      convolve(context, conv, x_array.data, weight_array.data, y.data, epilogue);
    }
  };

  std::unique_ptr<Job> make_job(const Layer& layer, const Convolution& conv, int64_t output_capacity,
                                bool with_residual = false) {
    auto job = std::make_unique<Job>();
    job->grid = layer.grid;
    job->geometry = layer.geometry;
    job->conv = conv;
    job->output_capacity = layer.geometry.kind == Kind::kSubmanifold ? kRows : output_capacity;
    job->indices = upload(std::vector<int64_t>(kRows * (1 + layer.grid.ndim()), -5));
    job->count = upload(std::vector<int32_t>{0});
    job->address = job->indices.on(context);
    job->count_address = job->count.on(context);
    job->x = integers((conv.inverse ? job->output_capacity : kRows) * conv.in_channels);
    job->weight = integers(int64_t{conv.out_channels} * layer.geometry.taps() * conv.in_channels);
    job->x_array = array_of(job->x, conv.dtype);
    job->weight_array = array_of(job->weight, conv.dtype);
    job->y = blank((conv.inverse ? kRows : job->output_capacity) * conv.out_channels, conv.dtype);
    if (with_residual) {
      job->residual = integers(job->y.size);
      job->residual_array = array_of(job->residual, conv.dtype);
      job->epilogue.residual = job->residual_array.data;
    }
    job->bytes = Frame::workspace_bytes(context, std::ref(*job));
    job->workspace = upload(std::vector<char>(job->bytes + Frame::kAlignment, 0x7f));
    job->frame = std::make_unique<Frame>(context.device(), aligned(*job), job->bytes, std::ref(*job));
    return job;
  }

  void* aligned(const Job& job) const {
    char* memory = job.workspace.on(context);
    return memory + (-reinterpret_cast<uintptr_t>(memory) % Frame::kAlignment);
  }

  void run(Job& job, const std::vector<Site>& sites, int32_t count) const {
    std::vector<int64_t> flat;
    for (const Site& site : sites) flat.insert(flat.end(), site.begin(), site.end());
    detail::copy_bytes(context, job.indices.on(context), upload(flat).on(context), flat.size() * sizeof(int64_t));
    detail::copy_bytes(context, job.count.on(context), upload(std::vector{count}).on(context), sizeof(count));
    job.frame->run(context.stream());
  }

  void expect_right(Job& job, const std::vector<Site>& sites) const {
    run(job, sites, static_cast<int32_t>(sites.size()));
    job.status.check(context);
    Layer layer{job.grid, sites, {}, job.geometry, {}, nullptr};
    connect(layer);
    EXPECT_EQ(job.status.rows(job.geometry.kind == Kind::kSubmanifold ? "input" : "layer"), layer.outputs.size());

    const Convolution& conv = job.conv;
    const int64_t in = conv.in_channels, out = conv.out_channels;
    Values y((conv.inverse ? sites : layer.outputs).size() * out);
    if (!job.residual.empty()) std::copy_n(job.residual.begin(), y.size(), y.begin());
    for (const Pair& pair : layer.pairs) {
      for (int64_t o = 0; o < out; ++o) {
        for (int64_t i = 0; i < in; ++i) {
          y[(conv.inverse ? pair.input : pair.output) * out + o] +=
              job.weight[(o * job.geometry.taps() + pair.tap) * in + i] *
              job.x[(conv.inverse ? pair.output : pair.input) * in + i];
        }
      }
    }
    Array in_use = job.y;
    in_use.size = static_cast<int64_t>(y.size());
    EXPECT_TRUE(holds(in_use, y));
  }

  Layer halving() const { return make_layer({1, {40, 40}}, {}, {Kind::kRegular, {2, 2}, {2, 2}, {0, 0}, {1, 1}, {}}); }

  const std::vector<Site> three = {{0, 0, 0}, {0, 2, 2}, {0, 4, 4}};
  const std::vector<Site> two = {{0, 0, 0}, {0, 2, 2}};
};

TEST_P(Frames, GiveTheRightRowsForEveryCount) {
  for (const Kind kind : kKinds) {
    for (const Kernel kernel : {Kernel::kNarrow, Kernel::kMma, Kernel::kWgmma}) {
      for (const RowOrder order : {RowOrder::kNatural, RowOrder::kSorted}) {
        const Layer layer = random_layer(kind, static_cast<int>(integer(1, 3)), 0, false);
        Convolution conv{nullptr, kind != Kind::kSubmanifold && integer(0, 1) == 0, 4, 8};
        conv.dtype = conv.weight_dtype = DType::kFloat16;
        conv.kernel = kernel;
        conv.row_order = order;
        SCOPED_TRACE(testing::Message() << name_of(kernel) << ", order " << static_cast<int>(order));
        const Grid output = layer.geometry.output_grid(layer.grid);
        const auto job = make_job(layer, conv, std::min(kRows * 27, output.batch_size * output.volume()));
        for (const int64_t draws : {kRows, int64_t{0}, int64_t{1}, int64_t{257}}) {
          expect_right(*job, random_sites(layer.grid, draws, true));
        }
      }
    }
  }
}

TEST_P(Frames, AddAResidualOnEveryKernel) {
  as_each_gpu([&] {
    const Layer layer = halving();
    const std::pair<DType, Kernel> paths[] = {{DType::kFloat16, Kernel::kNarrow}, {DType::kFloat16, Kernel::kMma},
                                              {DType::kFloat16, Kernel::kWgmma},  {DType::kBFloat16, Kernel::kWgmma},
                                              {DType::kFloat32, Kernel::kMma},    {DType::kFloat32, Kernel::kWgmma}};
    for (const auto& [dtype, kernel] : paths) {
      for (const int channels : {12, 32, 56, 136}) {
        Convolution conv{nullptr, false, 8, channels};
        conv.dtype = conv.weight_dtype = dtype;
        conv.kernel = kernel;
        conv.allow_tf32 = kernel == Kernel::kWgmma;
        conv.row_order = channels == 32 ? RowOrder::kNatural : RowOrder::kSorted;
        SCOPED_TRACE(testing::Message() << name_of(kernel) << ", " << channels << " channels");
        expect_right(*make_job(layer, conv, 400, true), random_sites(layer.grid, 300, false));
      }
    }
  });
}

TEST_P(Frames, KeepAFaultUntilItIsChecked) {
  const auto job = make_job(halving(), {nullptr, false, 4, 8}, 2);
  run(*job, three, 3);
  run(*job, two, 2);
  try {
    job->status.check(context);
    ADD_FAILURE() << "the overflow was lost";
  } catch (const CapacityError& error) {
    EXPECT_STREQ(error.what(), "layer needs a capacity of 3 rows, but has 2");
    EXPECT_EQ(error.needed, 3);
  }
  run(*job, {{0, 0, 0}, {0, 40, 1}}, 2);
  EXPECT_REFUSED("row 1 of indices has coordinate 40 on axis 0", job->status.check(context));
  run(*job, two, -1);
  EXPECT_REFUSED("input was given a count of -1 rows", job->status.check(context));
  run(*job, std::vector<Site>(kRows, Site{0, 1, 1}), kRows + 1);
  EXPECT_THROW(job->status.check(context), CapacityError);
  expect_right(*job, two);
}

TEST_P(Frames, RefuseBadArguments) {
  const auto job = make_job(halving(), {nullptr, false, 4, 8}, 2);
  const auto start = [&](void* workspace, size_t bytes) {
    Frame(context.device(), workspace, bytes, std::ref(*job)).run();
  };
  EXPECT_REFUSED("too small", start(aligned(*job), job->bytes - 1));
  EXPECT_REFUSED("aligned", start(static_cast<char*>(aligned(*job)) + 16, job->bytes));
  const auto sites = [&](const Capacity& capacity) {
    return std::make_shared<Sites>(context, job->address, IndexType::kInt64, job->count_address, job->grid, capacity);
  };
  EXPECT_REFUSED("no status", sites({kRows, "input", nullptr}));
  EXPECT_REFUSED("the capacity of input is 0", sites({0, "input", &job->status}));
  EXPECT_REFUSED("need one too", Rulebook::build(context, sites({kRows, "input", &job->status}), job->geometry));
  expect_right(*job, two);
}

TEST_P(Frames, VoxelMeansCountPastTheirCapacity) {
  const Array points =
      array_of({0.1, 2, 1.5, 4, 0.2, 6, 0.3, 100, 9, 1, /* next cloud */ 0.4, 8, 2.5, 1, 3.5, 1}, DType::kFloat32);
  const Buffer<int32_t> ends = upload(std::vector<int32_t>{5, 7});
  const Buffer<int32_t> indices = upload(std::vector<int32_t>(8, -1)), count(context, 1);
  const Array features = blank(8, DType::kFloat64);
  const VoxelMeans means{{points.data, points.dtype, 8, 2}, ends.on(context), 2, 2, features.dtype, 3};
  voxel_means(context, {{1}, {0}, {4}}, means, features.data, indices.on(context), count.on(context));
  EXPECT_EQ(download(count.on(context), 1)[0], 4);
  EXPECT_EQ(download(indices.on(context), 8), (std::vector<int32_t>{0, 0, 0, 1, 1, 0, -1, -1}));
  EXPECT_TRUE(holds(features, {0.15, 4, 1.5, 4, 0.4, 8, NAN, NAN}, 1e-6));
}

SPCONV_ON_EACH_DEVICE(Frames);

}  // namespace spconv::test
