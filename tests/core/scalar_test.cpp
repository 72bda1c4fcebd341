#include "harness.h"

namespace spconv::test {

// Walks the finite numbers of a 16-bit format. Each must have its defined value and survive a round trip, and what lies
// between two of them must round to the nearer, or from the middle to the even one. Past the last lies infinity.
template <class T>
void expect_ieee_rounding(int fraction_bits, int bias) {
  const int one = 1 << fraction_bits, infinity = 0x8000 - one;
  const auto value_of = [&](int bits) {
    const int exponent = bits / one;
    return std::ldexp(bits % one + (exponent > 0 ? one : 0), std::max(exponent, 1) - bias - fraction_bits);
  };
  for (int bits = 0; bits < infinity; ++bits) {
    const auto value = static_cast<float>(value_of(bits));
    const auto middle = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
    ASSERT_EQ(T(value).bits, bits);
    ASSERT_EQ(T(-value).bits, bits | 0x8000);
    ASSERT_EQ(static_cast<float>(T(-value)), -value);
    ASSERT_EQ(T(std::nextafter(middle, 0.F)).bits, bits);
    ASSERT_EQ(T(middle).bits, bits + bits % 2);
    ASSERT_EQ(T(std::nextafter(middle, INFINITY)).bits, bits + 1);
  }
  EXPECT_EQ(T(3.4028234e38F).bits, infinity);
  EXPECT_EQ(static_cast<float>(T(-INFINITY)), -INFINITY);
  for (const uint32_t nan : {0x7f800001U, 0x7fc00000U, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(static_cast<float>(T(detail::bit_cast<float>(nan)))));
  }
}

TEST(Scalars, HalfRoundsAsIeee) { expect_ieee_rounding<detail::Half>(10, 15); }
TEST(Scalars, BFloat16RoundsAsIeee) { expect_ieee_rounding<detail::BFloat16>(7, 127); }

}  // namespace spconv::test
