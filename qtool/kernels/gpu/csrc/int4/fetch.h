// Starts the copies of one step's operands into shared memory. Past an edge of a matrix, zeros are written.
//
// A thread works out the addresses of its weights once for each tile. A step then costs it few instructions, which
// matters because one token leaves few to spare.
#pragma once

#include "tile.h"

constexpr int kStepColumns = kStepSlabs * kSlabColumns;

// These are one thread's vectors of an operand, through a tile's steps.
struct Stream {
  const char* first;
  int columns_left;  // This many lie from its first vector to the edge. It is 0 or less if the row does not exist.

  DEVICE void copy(Vector* target, Offset bytes, int columns) const {
    copy_async(target, first + bytes, columns < columns_left);
  }
};

// Copies the scales, the zeros or the super-scales of a warp's pieces, with one lane for each vector. In shared
// memory they are [piece][record][vector], and a lane's number is its vector's index there.
//
// A piece has `Records` records of `Vectors` vectors. In global memory, a strip's records lie one after another,
// and each is for `RecordColumns` columns. If that is 0, a strip has only one.
template <int Records, int Vectors, int RecordColumns>
struct Parameters {
  static constexpr unsigned kLanes = kWarpPieces * Records * Vectors;
  static_assert(kLanes <= kWarpSize);
  Stream stream;

  DEVICE static unsigned own_piece() { return this_lane() / (Records * Vectors); }
  DEVICE static unsigned own_record() { return this_lane() / Vectors % Records; }
  DEVICE static unsigned own_vector() { return this_lane() % Vectors; }

  DEVICE static int strip(Place place) { return place.first_strip + strip_of_piece(own_piece()); }

  // Returns the first of the columns for which this lane copies in a step.
  DEVICE static unsigned column(int step) {
    const unsigned in_step = slab_of_piece(own_piece()) * kSlabColumns + own_record() * (kSlabColumns / Records);
    return step * kStepColumns + in_step;
  }

  // `first_record` is that of `strip(place)`.
  DEVICE void start(const Matrix& w, Place place, const char* first_record) {
    const int columns = strip(place) < w.strips() ? w.slabs() * kSlabColumns : 0;
    stream = {first_record + own_vector() * sizeof(Vector), columns};
  }

  DEVICE void copy(void* targets, int step) const {
    if (this_lane() >= kLanes) return;
    unsigned record_in_strip = 0;
    if constexpr (RecordColumns != 0) record_in_strip = column(step) / RecordColumns;
    Vector* target = static_cast<Vector*>(targets) + this_lane();
    stream.copy(target, record_in_strip * (Vectors * sizeof(Vector)), column(step));
  }
};

// Each warp copies the weights that it will multiply.
struct WeightSources {
  Stream codes[WARP_STRIPS];
  Parameters<kRecords, kScaleVectors, kRecordColumns> scales;
  Parameters<kSpans, 1, GROUP_SIZE> zeros;
  Parameters<1, kSuperScaleVectors, kSuperGroupColumns> super_scales;

  DEVICE void start(const Matrix& w, Place place) {
    UNROLL for (int index = 0; index < WARP_STRIPS; ++index) {
      const int strip = place.first_strip + strip_of_piece(index);
      const Vector* first = w.piece(strip, this_depth()) + this_lane();
      const int columns_left = strip < w.strips() ? (w.slabs() - this_depth()) * kSlabColumns : 0;
      codes[index] = {reinterpret_cast<const char*>(first), columns_left};
    }
    scales.start(w, place, w.scales_of(scales.strip(place), 0));
    if (HAS_ZEROS) zeros.start(w, place, w.zeros_of(zeros.strip(place), 0));
    if (SCALE_TYPE == kSixBitScales) super_scales.start(w, place, w.super_scales_of(super_scales.strip(place), 0));
  }

  DEVICE void copy(Operands& operands, int step) const {
    const int warp = this_warp();
    const Offset step_bytes = Offset{step} * (kStepSlabs * kPieceVectors * sizeof(Vector));
    UNROLL for (int piece = 0; piece < kWarpPieces; ++piece) {
      const int slabs = piece / WARP_STRIPS * kDepthWarps;
      UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int bytes = (slabs * kPieceVectors + chunk * kWarpSize) * sizeof(Vector);
        Vector* target = &operands.codes[warp][piece][chunk][this_lane()];
        codes[piece % WARP_STRIPS].copy(target, step_bytes + bytes, step * kStepColumns + slabs * kSlabColumns);
      }
    }
    scales.copy(operands.scales[warp], step);
    if (HAS_ZEROS) zeros.copy(operands.zeros[warp], step);
    if (SCALE_TYPE == kSixBitScales) super_scales.copy(operands.super_scales[warp], step);
  }
};

// The whole block copies a step's activations, and the norm's gains. Neighbouring threads read neighbouring
// addresses. A thread's columns are the same for every token, so it keeps nothing from one step to the next.
DEVICE void copy_activations(const Problem& problem, Place place, const Notes& notes, Operands& operands) {
  constexpr int kStepVectors = kStepSlabs * kInputVectors;
  constexpr int kPassTokens = kThreads / kStepVectors;
  const int slab = threadIdx.x % kStepVectors / kInputVectors;
  const int vector = threadIdx.x % kInputVectors;
  const unsigned column = place.step * kStepColumns + threadIdx.x % kStepVectors * kHalvesPerVector;
  const unsigned columns = problem.w.columns;
  const Half* in_first_row = problem.x + column;

  UNROLL for (int first = 0; first < TOKENS; first += kPassTokens) {
    const int token = first + threadIdx.x / kStepVectors;
    if (TOKENS < kPassTokens && token >= TOKENS) break;
    const unsigned row = EXPERTS ? notes.input_rows[token] : place.first_token + token;
    const char* source = reinterpret_cast<const char*>(in_first_row) + Offset{row} * (2 * columns);
    const bool in_bounds = column < columns && place.first_token + token < problem.tokens;
    copy_async(&operands.x[slab][token][swizzled(vector, token)], source, in_bounds);
  }
  if (NORM && threadIdx.x < kStepVectors) {
    copy_async(&operands.gains[slab][vector], problem.gains + column, column < columns);
  }
}
