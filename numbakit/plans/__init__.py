"""Pure checks and planners. A plan holds sizes, strides and offsets, but no address."""
