// A label says in words what a collective is, and where the user's program has it, if that is
// known: "all-reduce(sum) f32[1024] in jit_step at train.py:12".
#pragma once

#include <string>
#include <string_view>

namespace weft {

inline constexpr std::string_view kBeforeSource = " at ";

inline std::string Title(const std::string& label) {
  return label.substr(0, label.find(kBeforeSource));
}

// "train.py:12", or nothing.
inline std::string Source(const std::string& label) {
  const size_t found = label.find(kBeforeSource);
  return found == std::string::npos ? "" : label.substr(found + kBeforeSource.size());
}

// One of the collectives that a message compares.
inline std::string WithDetails(const std::string& label, const std::string& details) {
  const std::string source = Source(label);
  return Title(label) + " (" + details + (source.empty() ? ")" : ") at " + source);
}

// A message about the collective. `news` goes on from its title, and ends with a whole sentence.
// If it compares collectives, it has given the lines that matter.
inline std::string About(const std::string& label, const std::string& news) {
  const std::string source = news.find(") at ") == std::string::npos ? Source(label) : "";
  return Title(label) + " " + news + (source.empty() ? "" : " (collective at " + source + ")");
}

}  // namespace weft
