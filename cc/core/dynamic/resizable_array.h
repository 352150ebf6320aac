// The storage of a dynamic table and of its optimizer slots.
#ifndef TSO_CORE_DYNAMIC_RESIZABLE_ARRAY_H_
#define TSO_CORE_DYNAMIC_RESIZABLE_ARRAY_H_

#include "cc/core/base/types.h"

namespace tso {

// Contiguous rows whose number changes. The caller serializes writes with all other access.
class ResizableArray {
 public:
  virtual ~ResizableArray() = default;

  virtual void* data() const = 0;
  virtual Index row_count() const = 0;
  virtual Index bytes_per_row() const = 0;

  // Makes the array writable, with capacity for `row_count` rows. It may change data(). The rows
  // are preserved, also if it throws std::bad_alloc.
  virtual void Reserve(Index row_count) = 0;
  // Requires Reserve for at least `row_count`. New rows are uninitialized.
  virtual void Resize(Index row_count) = 0;

  char* GetRowAddress(Index row) const {
    return static_cast<char*>(data()) + row * bytes_per_row();
  }
};

}  // namespace tso

#endif  // TSO_CORE_DYNAMIC_RESIZABLE_ARRAY_H_
