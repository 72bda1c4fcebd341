// Runs an exported network: scans in, features out.
#include <spconv/network.h>

#include <chrono>
#include <cstdio>

#include "device.h"
#include "files.h"

namespace {

constexpr char kUsage[] = R"(usage: run_network NETWORK SCAN... [options]
  SCAN                  a KITTI .bin or a nuScenes .pcd.bin, one for each sample of the batch
  --columns N           the float32 values in each point of the scans, if not 4, or 5 for a .pcd.bin
  --output FOLDER       write NAME.npy for each output, and NAME.indices.npy for a sparse one
  --frames N            time N more frames, and show the memory in use before and after
  --capacity NAME=ROWS  replace one of the file's capacities
  --cpu                 use the CPU even if there is a GPU)";

struct Options {
  std::vector<std::string> files;
  std::filesystem::path output;
  int64_t frames = 0;
  int64_t columns = 0;
  spconv::Network::Capacities capacities;
  bool cpu = false;
};

int64_t count_in(const std::string& text) {
  if (text.empty() || text.size() > 10 || text.find_first_not_of("0123456789") != std::string::npos) {
    throw std::invalid_argument("'" + text + "' is not a count\n" + kUsage);
  }
  return std::stoll(text);
}

Options parse(const std::vector<std::string>& words) {
  Options options;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    const bool has_value = i + 1 < words.size();
    if (word == "--cpu") {
      options.cpu = true;
    } else if (word == "--output" && has_value) {
      options.output = words[++i];
    } else if (word == "--columns" && has_value) {
      options.columns = count_in(words[++i]);
    } else if (word == "--frames" && has_value) {
      options.frames = count_in(words[++i]);
    } else if (word == "--capacity" && has_value) {
      const std::string& pair = words[++i];
      const size_t equals = pair.rfind('=');
      options.capacities[pair.substr(0, equals)] = count_in(pair.substr(equals + 1));
    } else if (word.rfind("--", 0) == 0) {
      throw std::invalid_argument(word + " is unknown, or lacks its value\n" + kUsage);
    } else {
      options.files.push_back(word);
    }
  }
  if (options.files.size() < 2) throw std::invalid_argument(std::string("a network and a scan are needed\n") + kUsage);
  return options;
}

// The milliseconds from the points, on the device, to results that are known to be whole.
double run_frame(spconv::Network& network, const std::vector<spconv::Points>& clouds) {
  const auto start = std::chrono::steady_clock::now();
  network.run(clouds.data(), static_cast<int>(clouds.size()));
  network.check();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

// Linux tells it; elsewhere this is 0.
size_t resident_bytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmRSS:";) {
  }
  size_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes << 10;
}

void time_frames(spconv::Network& network, const std::vector<spconv::Points>& clouds, const Device& device,
                 int64_t frames) {
  std::vector<double> times(frames);
  const size_t device_before = device.used_bytes(), host_before = resident_bytes();
  for (double& time : times) time = run_frame(network, clouds);
  const size_t device_after = device.used_bytes(), host_after = resident_bytes();
  std::sort(times.begin(), times.end());
  std::printf("%zu frames: median %.3f ms, 99th percentile %.3f ms\n", times.size(), times[frames / 2],
              times[(frames * 99 + 99) / 100 - 1]);
  std::printf("device memory: %zu KiB before, %zu KiB after\n", device_before >> 10, device_after >> 10);
  std::printf("host memory: %zu KiB before, %zu KiB after\n", host_before >> 10, host_after >> 10);
}

std::vector<char> download(const Device& device, const void* array, const std::vector<int64_t>& shape, size_t bytes) {
  for (const int64_t size : shape) bytes *= size;
  std::vector<char> data(bytes);
  device.copy(data.data(), array, bytes);
  return data;
}

// NumPy has no bf16, which is the upper half of fp32.
std::vector<char> widened(const std::vector<char>& halves) {
  std::vector<char> data(2 * halves.size());
  for (size_t i = 0; i < halves.size(); i += 2) std::copy_n(&halves[i], 2, &data[2 * i + 2]);
  return data;
}

void save(const spconv::Network::Output& output, std::vector<int64_t> shape, const Device& device,
          const std::filesystem::path& folder) {
  std::string name = output.name;
  std::replace(name.begin(), name.end(), '/', '_');  // so that it stays in the folder
  std::filesystem::create_directories(folder);
  const std::vector<char> data = download(device, output.data, shape, spconv::size_of(output.dtype));
  write_npy(folder / (name + ".npy"), output.dtype == spconv::DType::kFloat16 ? "<f2" : "<f4", shape,
            output.dtype == spconv::DType::kBFloat16 ? widened(data) : data);
  if (output.indices == nullptr) return;
  shape[1] = 1 + output.grid.ndim();
  write_npy(folder / (name + ".indices.npy"), "<i4", shape, download(device, output.indices, shape, sizeof(int32_t)));
}

void run(const Options& options) {
  const std::unique_ptr<Device> device = options.cpu ? std::make_unique<Device>() : best_device();
  spconv::Network network(device->context(), options.files[0], options.capacities);
  const std::shared_ptr<void> workspace = device->allocate(network.workspace_bytes());
  network.attach(workspace.get(), network.workspace_bytes());
  std::printf("%s, with a workspace of %zu KiB\n", device->name().c_str(), network.workspace_bytes() >> 10);

  const int columns = network.input().channels;
  std::vector<std::shared_ptr<void>> memory;
  std::vector<spconv::Points> clouds;
  for (size_t i = 1; i < options.files.size(); ++i) {
    const std::vector<float> points = read_scan(options.files[i], columns, options.columns);
    void* data = memory.emplace_back(device->allocate(points.size() * sizeof(float))).get();
    device->copy(data, points.data(), points.size() * sizeof(float));
    clouds.push_back({data, spconv::DType::kFloat32, static_cast<int64_t>(points.size() / columns), columns});
  }

  std::printf("first frame: %.3f ms\n", run_frame(network, clouds));
  if (options.frames > 0) time_frames(network, clouds, *device, options.frames);

  for (const spconv::Network::Output& output : network.outputs()) {
    std::vector<int64_t> shape = output.shape;
    if (output.indices != nullptr) shape[0] = output.rows;
    std::string sizes;
    for (const int64_t size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
    std::printf("%s: %s [%s]\n", output.name.c_str(), output.indices != nullptr ? "sparse" : "dense", sizes.c_str());
    if (!options.output.empty()) save(output, shape, *device, options.output);
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    run(parse({argv + 1, argv + argc}));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "run_network: %s\n", error.what());
    return 1;
  }
}
