// Every constant that was fitted to timings, and the hardware that it was fitted on. They steer speed alone, but for
// those marked "bits", which also decide the order of a sum or the instructions that make it.
#pragma once

namespace spconv::tuning {

// ---- H100 80GB HBM3, on LiDAR scans and closed surfaces. Other GPUs use the same values. ----

constexpr double kCyclesPerMicrosecond = 1700;
constexpr double kCapacityInUse = 2.0 / 3;  // the share of its rows that a table with a count is taken to use

// Which kernel (bits).
constexpr int kMostNarrowChannels = 32;          // in; a wider 16-bit or int8 layer is bound by arithmetic
constexpr int kMostMmaTf32Channels = 16;         // in; up to here the rounded copy that wgmma needs is not repaid
constexpr int kMostMultiplyAddWeights = 8 * 16;  // for each tap; up to here plain fp32 beats six bf16 products
constexpr int kLeastManyTaps = 33;               // from here on, a layer of up to 64 channels gathers into registers
constexpr int kMostPairMmaChannels = 32;         // in and out; a wider weight gradient takes wgmma
constexpr int kLeastGroupWeights = 8 * 8;        // for each tap; smaller groups take the depthwise kernel
constexpr int kLeastGroupWeightsWithBlas = 16 * 16;
constexpr int kMostTapsForPackedGroups = 32;  // for a group that fills 16 bytes to take the depthwise kernel
constexpr int kBundleChannels = 32;           // of the groups whose weight gradient is taken as one layer
constexpr int kBundleChannelsIn16Bits = 128;

// With few rows, the mma kernel's tile is narrowed to fill the device.
constexpr int kLeastMmaColumnsToFill = 32;

// The wgmma kernel's tile. A stage costs a fixed part, and a share of the 128-byte rows that it moves through shared
// memory: one share whatever it holds, and one in proportion to its channels.
constexpr double kStageCycles = 200;
constexpr double kCyclesPerStageRow = 0.35;
constexpr double kCyclesPerFilledStageRow = 0.5;
constexpr double kStoreCycles = 500;
constexpr double kStoredBytesPerCycle = 48;

// The same in fp32, for 128 rows and a step of 16 channels. Splitting and adding bind a narrow tile.
constexpr double kFp32StageCycles = 270;
constexpr double kFp32StepCycles = 110;
constexpr double kFp32StepCyclesPerColumn = 4.9;

// Splitting a tile's sum over the taps (bits). A tile is 128 rows by 128 columns here.
constexpr int kMostSplits = 9;
constexpr int kLeastStagesToSplit = 128;  // in 16 bits or TF32; a shorter sum does not repay the host's second launch
constexpr int kLeastStagesPerSplit = 18;  // which must repay writing and reading a tile of partial sums
constexpr int kLeastFp32StagesPerSplit = 12;

// Sorting a table's rows: what it costs in microseconds, and what it saves.
constexpr double kSortMicroseconds = 14;
constexpr double kSortPassMicroseconds = 8;
constexpr double kSortMicrosecondsPerWord = 4e-6;  // a row has a word for each tap, and kSortWordsPerRow more
constexpr int kSortWordsPerRow = 4;
constexpr double kEagerSortMicroseconds = 40;  // more: the host pays too, and the sort runs beside no other layer
constexpr int kMostCallsOfOnePass = 24;        // a table that serves more is being kept, and will repay that
constexpr double kTapsLeftBySorting = 0.45;
constexpr double kHeaviestSortedTile = 0.9;             // its time, as a share of an unsorted tile's
constexpr double kNarrowTimeSavedBySorting = 0.25;      // gathers bind that kernel
constexpr double kUsesOfASubmanifoldTable = 2;          // layers come in runs on the same sites
constexpr double kMultiplyAddsPerCycleIn16Bits = 1000;  // of mma and narrow, on one multiprocessor
constexpr double kMultiplyAddsPerCycleInTf32 = 400;
constexpr double kMultiplyAddsPerCycleInFp32 = 70;

// Sorting in zones, whose sources stay in the L2 cache. A table with fewer pairs gains more from one order for all
// rows.
constexpr unsigned kZoneRows = 1 << 17;
constexpr int kLeastPercentOfPairsForZones = 45;  // of the entries

// The weight gradient's splits (bits).
constexpr int kPairSplitsPerTap = 4;          // to share the pairs evenly, as taps differ
constexpr int kEntriesPerPairSplit = 4096;    // which must repay writing a tile of partial sums
constexpr int kWavesOfWholeTaps = 4;          // with so many waves of blocks, whole taps even out by themselves
constexpr int kFewWeightQuads = 16384;        // below this, eight threads share the adding of a quad's partial sums
constexpr int kDepthwiseThreads = 96 * 1024;  // about what the GPU runs at once
constexpr int kEntriesPerDepthwiseSplit = 256;

// A weight of this many values is transposed through shared memory.
constexpr int kLeastTiledWeight = 1 << 18;

// ---- An x86-64 CPU. ----

constexpr int kLeastGroupWeightsOnCpu = 5 * 5;

// Skipping zeros, on an AMD EPYC (bits of the weight gradient). Times are shares of that without.
constexpr double kTimeOfSkippingStep = 0.16;  // of a whole step, besides its multiply-adds
constexpr double kMostTimeWithSkipping = 0.85;

}  // namespace spconv::tuning
