"""The formulas of `ft.random`. They run on plain arrays and on traced ones alike, so here both count as `Array`."""
