#include "networks.h"

namespace spconv::test {
namespace network_test {

// Reading is the host's work, so these run once.
class NetworkFileTest : public NetworkTest {
 protected:
  std::string refusal_of(const std::string& bytes) const {
    return refusal([&] { Network(context, written(bytes)); });
  }
};

TEST_P(NetworkFileTest, ChecksumIsZlibs) { EXPECT_EQ(detail::crc32_of("56789", detail::crc32_of("1234")), 0xcbf43926); }

TEST_P(NetworkFileTest, NamesWhatIsWrongWithTheContainer) {
  const std::string file = contents();
  const std::vector<std::array<std::string, 3>> edits = {
      {R"(version":"1")", R"(version":"3")", "format version 3, but this spconv reads up to version 2"},
      {"spconv_version", "version", "not a network from spconv.pytorch.export"},
      {"[8,9,3]", "[8,9,4]", "the offsets of tensor a"},
      {"[8,9,3]", "[8,3,9]", "must have the shape [8, 9, 3]"},
      {"[8,9,3]", "[4294967296,4294967296,3]", "too large"},
      {"[0,432]", "[9000000000000000000,9000000000000000432]", "truncated or damaged"},
      {"[0,432]", "[2,434]", "checksum"},
      {"[0,432]", "[-432,0]", "must be an integer"},
      {R"("dtype":"F32")", R"("dtype":"I32")", "unknown"},
      {"[8,9,3]", std::string(100000, '[') + std::string(100000, ']'), "must be an integer"}};
  for (const auto& [old, with, words] : edits) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, refusal_of(with_header_edited(file, old, with)));
  }
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "belong to no tensor", refusal_of(file + "more"));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "not a safetensors file", refusal_of("some other kind of file"));
}

TEST_P(NetworkFileTest, NamesWhatIsWrongWithTheStructure) {
  const std::vector<std::array<std::string, 3>> edits = {
      {R"("inputs":[3])", R"("inputs":[4])", "steps[3].inputs[0] refers to nothing"},
      {R"("rulebook":2)", R"("rulebook":3)", "steps[2].rulebook refers to nothing"},
      {R"("weight":"a")", R"("weight":"c")", "no tensor is named c"},
      {R"("sites":"down")", R"("sites":"up")", "no earlier sites are named up"},
      {R"("rulebook":2)", R"("rulebook":0)", "must lie on the sites of input, not those of down"},
      {"[4,0,1]", "[4,0,2]", "must lie on the sites of input"},
      {R"("residual":5)", R"("residual":4)", "a residual of 8 channels to 19"},
      {R"("channels":3)", R"("channels":4)", "must have the shape [8, 9, 4]"},
      {R"("groups":1)", R"("groups":2)", "groups, which must divide"},
      {R"("bias":"bias")", R"("bias":"a")", "cannot take the dtype"},
      {"[2,5,6,8]", "[2,5,6,7]", "does not hold"},
      {"max_pool", "min_pool", "\"min_pool\", which is unknown"},
      {R"("name":"down")", R"("name":"input")", "two capacities are named input"},
      {R"("stride":[2,2])", R"("stride":[2])", "rulebooks[1]: stride has 1 axes"},
      {"300", "3000000000", "input.capacity is 3000000000"}};
  for (const auto& [old, with, words] : edits) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, refusal_of(contents(replaced(kStructure, old, with))));
  }
}

TEST_P(NetworkFileTest, NamesWhatIsWrongWithInt8) {
  const std::vector<std::array<std::string, 3>> edits = {
      {R"("scale":0.5)", R"("scale":0)", "steps[0].scale is 0"},
      {R"("output_scale":0.25)", R"("output_scale":1e-40)", "steps[3].output_scale is"},
      {R"("inputs":[1])", R"("inputs":[0])", "must be int8, but value 0 is not"},
      {"[2,1]", "[0,1]", "cannot be int8, but value 1 is"},
      {R"("scale":0.5)", R"("scale":2)", "scales differ"},
      {R"("value":6)", R"("value":3)", "outputs[1].value cannot be int8"},
      {"dequantize", "epilogue", "steps[5].inputs cannot be int8"},
      {R"("dequantize","inputs":[3])", R"("epilogue","inputs":[0],"residual":1)", "residual cannot be int8"},
      {R"("channels":16})", R"("channels":8})", "a multiple of 16"},
      {R"("weight":"w")", R"("weight":"a")", "cannot take the dtype"},
      {R"("bias":)", R"("shift":)", "has no \"shift\""}};
  for (const auto& [old, with, words] : edits) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, refusal_of(contents(replaced(kInt8, old, with))));
  }
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "\"I8\", which is unknown",
                      refusal_of(with_header_edited(contents(kInt8), R"(version":"2")", R"(version":"1")")));
}

TEST_P(NetworkFileTest, RefusesTruncationsAndFlippedBits) {
  const std::string file = contents();
  for (size_t at = 0; at < file.size(); at += at < 64 ? 1 : 7) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, path, refusal_of(file.substr(0, at))) << "cut at " << at;
    std::string flipped = file;
    flipped[at] = static_cast<char>(flipped[at] ^ (1 << integer(0, 7)));
    EXPECT_PRED_FORMAT2(testing::IsSubstring, path, refusal_of(flipped)) << "flipped at " << at;
  }
}

// Each number in turn is replaced. The file must be refused, or else run.
TEST_P(NetworkFileTest, SurvivesAStructureThatLies) {
  const std::vector<std::string> lies = {"0",  "1",    "2",     "7",    "2147483647", "4611686018427387904",
                                         "-1", "1e30", "1e300", "null", "[]",         "\"input\""};
  const Values zeros(4096);
  int ran = 0, refused = 0;
  for (const std::string structure : {kStructure, kVoxelizer, kInt8}) {
    for (size_t at = 0, end = 0; (at = structure.find_first_of("0123456789", end)) != std::string::npos;) {
      end = structure.find_first_not_of("0123456789", at);
      for (const std::string& lie : lies) {
        try {
          Loaded loaded(context, written(contents(std::string(structure).replace(at, end - at, lie))));
          const Network::Input& input = loaded.network.input();
          const std::vector<Points> clouds(input.grid.batch_size, {zeros.data(), DType::kFloat32, 1, input.channels});
          input.takes_points ? loaded.network.run(clouds.data(), static_cast<int>(clouds.size()))
                             : loaded.network.run(zeros.data(), reinterpret_cast<const int32_t*>(zeros.data()), 1);
          loaded.network.check();
          ++ran;
        } catch (const std::invalid_argument&) {
          ++refused;
        } catch (const CapacityError&) {
          ++ran;
        }
      }
    }
  }
  EXPECT_GT(ran, 100);
  EXPECT_GT(refused, 500);
}

INSTANTIATE_TEST_SUITE_P(On, NetworkFileTest, testing::Values(Context::kCpu), device_name);

}  // namespace network_test
}  // namespace spconv::test
