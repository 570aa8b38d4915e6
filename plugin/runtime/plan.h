// The steps of a program on each of its devices. compiler/artifact.proto describes them.
#pragma once

#include <vector>

#include "device/shape.h"

namespace weft {

struct Step;

struct Block {
  std::vector<int> arguments;
  std::vector<Step> steps;
  std::vector<int> results;
  std::vector<int> leftovers;
};

struct Step {
  enum class Kind {
    kStage,
    kCollective,
    kCallback,
    kWhile,
    kCase,
    kIf,
    kFor,
    kConstant,
    kFetch,
    kLibrary,
    kWait
  };
  enum class Comparison { kLt, kLe, kGt, kGe, kNe, kEq };

  Kind kind = Kind::kStage;
  int index = 0;
  std::vector<int> inputs;
  std::vector<int> outputs;
  std::vector<ShapePtr> shapes;  // Of the outputs.
  std::vector<Block> blocks;
  std::vector<int> dead;
  int64_t number = 0;
  Comparison comparison = Comparison::kLt;
  bool background = false;
  std::vector<int> collectives;
  std::vector<int> overwritten;
  std::vector<int> taken;
};

struct Plan {
  Block main;
  int num_slots = 0;

  // Whether it only gives all its arguments to one stage, and returns all that it makes.
  bool is_one_stage() const {
    return main.steps.size() == 1 && main.steps[0].kind == Step::Kind::kStage &&
           main.steps[0].inputs == main.arguments && main.steps[0].outputs == main.results;
  }
};

}  // namespace weft
