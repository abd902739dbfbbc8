// Finds the runs of a table's steps that are nearest to some queries. pytsm/ops/find.py defines the
// distances and what must be returned.
//
// A float32 scan brackets each run's distance between two limits, and gives up on runs that cannot
// be hits. The few that remain are measured in float64, so rounding in the scan never costs a hit.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/stop.h"

namespace pytsm::find {

struct Problem {
  // The history
  int64_t steps, width;
  const float* table;    // [steps, width], NaN where missing
  const int64_t* ticks;  // [steps]: int64 times, or the bits of float64 times
  bool float_ticks;

  // Where runs may start, in order of owner, series and step. Spans of one owner do not overlap.
  int64_t spans;
  const int64_t *firsts, *counts, *series;  // [spans]
  const int64_t* owners;                    // [spans]: the one query to compare; null for all

  // The queries
  int64_t queries, variables, length;
  const float* values;           // [queries, variables, length], NaN where missing
  const int64_t* columns;        // [variables]: each one's column in the table
  const double* weights;         // [variables]: 1 / scale; null to compare shapes
  const int64_t *after, *until;  // [queries]: the time keys of a run lie in (after, until]
  const int64_t* excluded;       // [queries]: a series to leave out
  double* bounds;                // [queries]: no hit is farther than this; lowered in place

  int64_t k;
  bool collapse;  // whether the hits will be chosen so that none overlap
};

struct Run {
  int64_t query, series, first;
  double distance;
};

// Every run that can be one of a query's k hits, in order of query, series and step.
std::vector<Run> run(const Problem& problem, int threads, const StopFlag& stop);

}  // namespace pytsm::find
