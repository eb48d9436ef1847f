"""The equations of the recurrent cells, which know no backend."""
