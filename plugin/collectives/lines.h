// The transfers of one direction that an engine has in hand, in a line for each peer.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

namespace weft {

template <typename T, typename Peer>
class Lines {
 public:
  struct Line {
    T* next;
    T* last;
    Peer* peer;  // Null until its link is open.
  };
  using Iterator = typename std::vector<Line>::iterator;

  // The copy stays where it is until Clear.
  const T* Add(const T& transfer) {
    if (used_ == store_.size()) store_.push_back(std::make_unique<T>(transfer));
    T* const added = &(*store_[used_++] = transfer);
    for (auto line = lines_.rbegin(); line != lines_.rend(); ++line) {
      if (line->last->peer != added->peer) continue;
      line->last->next = added;
      return line->last = added;
    }
    lines_.push_back({added, added, nullptr});
    return added;
  }

  void Clear() {
    lines_.clear();
    used_ = 0;
  }

  bool empty() const { return lines_.empty(); }
  Iterator begin() { return lines_.begin(); }
  Iterator end() { return lines_.end(); }
  // Moves the line on if its transfer is complete, and ends it after its last.
  Iterator After(Iterator line) {
    if (line->next->complete) line->next = static_cast<T*>(line->next->next);
    return line->next == nullptr ? lines_.erase(line) : line + 1;
  }

 private:
  std::vector<Line> lines_;
  std::vector<std::unique_ptr<T>> store_;  // It is kept, so that a collective allocates nothing.
  size_t used_ = 0;
};

}  // namespace weft
